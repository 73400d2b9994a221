"""Enrolling some of a data set's test people by day, and finding them in a generated clip by day and by night."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from reid_fast.core.types import Modality, Pixels
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.generated import generated_clip
from reid_fast.data.preprocess import decode
from reid_fast.embedder import Embedder
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.tracking.tracker import Tracker
from reid_fast.onboard.video.outputs import VideoWriter, annotated

_WALKERS, _ENROLLED, _PHOTOS = 6, 3, 4
_FRAMES, _FPS = 100, 15


def track_generated_clip(model: Embedder, samples: Sequence[Sample], video: Path) -> str:
    """Writes the annotated video, and a gallery beside it. Gives an account of the names claimed."""
    pictures: dict[tuple[str, Modality], list[Pixels]] = defaultdict(list)
    walkers, day = identities_of(samples)[:_WALKERS], model.modalities[0]
    for sample in samples:
        if sample.identity in walkers:
            pictures[sample.identity, sample.modality].append(decode(sample.path))
    account = []
    with Gallery(video.with_suffix(".db"), model) as gallery, closing(VideoWriter(video)) as writer:
        for name in walkers[:_ENROLLED]:
            if count := min(len(pictures[name, day]) // 2, _PHOTOS):  # these stay out of the clip
                photos = [pictures[name, day].pop() for _ in range(count)]
                gallery.add(name, model.embed(photos, day), day)
        tracker, enrolled, time = Tracker(model, gallery), gallery.names(), 0.0
        for modality in model.modalities:
            cast, counts = [name for name in walkers if pictures[name, modality]], Counter[str]()
            for frame, boxes, shown in generated_clip([pictures[name, modality] for name in cast], modality, _FRAMES):
                tracks = tracker.update(frame, boxes, modality, time)
                writer.write(annotated(frame, tracks), time)
                time += 1 / _FPS
                for track in tracks:
                    truth = cast[shown[track.row]]
                    counts.update(
                        enrolled=truth in enrolled, right=track.name == truth, wrong=track.name not in (None, truth)
                    )
            account.append(
                f"{modality}: {counts['right']} of the {counts['enrolled']} boxes of enrolled people were named, "
                f"and {counts['wrong']} boxes got a wrong name."
            )
        if not gallery.calibration:
            account.append("The run held out too few people to set a threshold, so the clip shows scores only.")
    return "\n".join(account)
