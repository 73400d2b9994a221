"""Enrolling someone who was seen in flight, from the crops that the review page shows of their track."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Codes, Modality, Pixels, Vectors
from reid_fast.embedder import Embedder
from reid_fast.formats.record import About, Crop
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.gallery.names import valid_name
from reid_fast.onboard.record.crops import from_jpeg
from reid_fast.onboard.record.reader import Record


class _RecordedModel(Embedder):
    """Stands for the model that made a record. A gallery takes ready vectors on the strength of its weights' hash."""

    def __init__(self, about: About) -> None:
        super().__init__((0, 0), about.dimension, MODALITIES, max_batch=1)
        self.backend, self.folder, self._checksum = "record", Path(about.model), about.checksum

    @property
    def checksum(self) -> str:
        return self._checksum

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        raise ReidError(f"A record cannot embed pictures. Load its model, {self.folder}.")


def enrol_tracks(
    file: Path, name: str, record: Record, tracks: Sequence[int], modality: Modality | None, keep_crops: bool
) -> Counter[Modality]:
    """Add the vectors of some tracks' crops to a gallery, and count them by camera. No model is loaded.

    Args:
        file: The gallery, which is created if need be. One of other weights than the record's is refused.
        name: The person.
        record: The flight.
        tracks: The ids of that person's tracks.
        modality: The one camera to take the crops of. None takes both.
        keep_crops: Whether the pictures are stored too, as `Gallery.migrate` needs.
    """
    name = valid_name(name)
    crops = dict.fromkeys(crop for track in tracks for crop in _crops_to_enrol(record, track, name, modality))
    pictures = {crop: from_jpeg(crop.jpeg) for crop in crops if keep_crops and crop.jpeg}
    if keep_crops and not all(crop in pictures for crop in crops):
        raise ReidError(f"{record.folder} has no pictures, as its frames were on the GPU. Leave out --keep-crops.")
    counts = Counter(crop.modality for crop in crops)
    with Gallery(file, _RecordedModel(record.about)) as gallery:
        for camera in counts:
            own = [crop for crop in crops if crop.modality == camera]
            vectors = record.as_vectors(b"".join(crop.vector for crop in own))
            gallery.add(name, vectors, camera, [pictures[crop] for crop in own] if keep_crops else None)
    return counts


def _crops_to_enrol(record: Record, track: int, name: str, modality: Modality | None) -> list[Crop]:
    """Of a track that had a name, only those taken under it: at other times it may have been on someone else."""
    crops = record.crops(track)
    if not crops:
        raise ReidError(f"{record.folder} has no track {track}. See the ids with: reid-fast review")
    names = {crop.name for crop in crops if crop.name is not None}
    if len(names) > 1 and name not in names:
        raise ReidError(
            f"Track {track} was named {' and '.join(map(repr, sorted(names)))}, so it may show several people. "
            "Give one of those names, or choose another track."
        )
    shown_as = name if name in names else next(iter(names), None)
    chosen = [crop for crop in crops if crop.name == shown_as and modality in (None, crop.modality)]
    if not chosen:
        raise ReidError(f"Track {track} has no {modality} crops to enrol. Leave out --modality.")
    return chosen
