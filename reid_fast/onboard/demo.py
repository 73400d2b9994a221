"""Enrolling some of a data set's test people by day, and finding them in a generated clip by day and by night."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from reid_fast.core.types import Modality, Pixels
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.generated import generated_clip
from reid_fast.data.preprocess import decode
from reid_fast.embedder import Embedder
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.video.annotation import Annotator
from reid_fast.onboard.video.outputs import VideoWriter

_PEOPLE_IN_CLIP = 6
_PEOPLE_ENROLLED = 3
_PHOTOS_ENROLLED = 4
_FRAMES_PER_MODALITY = 100
_FPS = 15

_Crops = dict[tuple[str, Modality], list[Pixels]]  # by identity and modality


@dataclass
class _Tally:
    """Counts of tracked boxes."""

    of_enrolled: int = 0
    named_right: int = 0
    named_wrong: int = 0


def track_generated_clip(model: Embedder, samples: Sequence[Sample], video: Path) -> str:
    """Track a clip made of these samples, and say how many of the names claimed were right.

    Args:
        model: Embeds the people.
        samples: Crops of people whom the model was not trained on.
        video: Where to write the annotated clip. The gallery is written beside it.
    """
    people = identities_of(samples)[:_PEOPLE_IN_CLIP]
    crops: _Crops = defaultdict(list)
    for sample in samples:
        if sample.identity in people:
            crops[sample.identity, sample.modality].append(decode(sample.path))
    lines = []
    with Gallery(video.with_suffix(".db"), model) as gallery, closing(VideoWriter(video)) as writer:
        _enrol(gallery, model, people[:_PEOPLE_ENROLLED], crops)
        enrolled = gallery.names()
        tracker, annotator = Tracker(model, gallery), Annotator()
        times = (index / _FPS for index in itertools.count())
        for modality in model.modalities:
            names, tally = [name for name in people if crops[name, modality]], _Tally()
            clip = generated_clip([crops[name, modality] for name in names], modality, _FRAMES_PER_MODALITY)
            for (frame, boxes, person_of_box), time in zip(clip, times, strict=False):
                tracks = tracker.update(frame, boxes, modality, time)
                writer.write(annotator.draw(frame, tracks, time), time)
                for track in tracks:
                    if track.row is not None:
                        true_name = names[person_of_box[track.row]]
                        tally.of_enrolled += true_name in enrolled
                        tally.named_right += track.name == true_name
                        tally.named_wrong += track.name not in (None, true_name)
            lines.append(
                f"{modality}: {tally.named_right} of the {tally.of_enrolled} boxes of enrolled people were named, "
                f"and {tally.named_wrong} boxes got a wrong name."
            )
        if not gallery.calibration:
            lines.append("The run held out too few people to set a threshold, so the clip shows scores only.")
    return "\n".join(lines)


def _enrol(gallery: Gallery, model: Embedder, names: Sequence[str], crops: _Crops) -> None:
    """The photos are taken out of `crops`, so that the clip does not show them."""
    modality = model.modalities[0]
    for name in names:
        own = crops[name, modality]
        photos = [own.pop() for _ in range(min(len(own) // 2, _PHOTOS_ENROLLED))]
        if photos:
            gallery.add(name, model.embed(photos, modality), modality)
