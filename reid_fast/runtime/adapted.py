"""An engine whose embeddings are adapted to its cameras. That happens after the back end, so it is the same on all."""

from collections.abc import Sequence

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Codes, Color, Modality, Pixels, Rects, Vectors
from reid_fast.data.frames import Frame
from reid_fast.data.preprocess import ImageSource
from reid_fast.embedder import Embedder
from reid_fast.formats.adaptation import Adaptation, adapted_calibration, adapted_checksum, centred
from reid_fast.formats.calibration import Calibration
from reid_fast.formats.database import storable_name


class AdaptedModel(Embedder):
    """It has only the modalities that were adapted, so that no unadapted vector passes for an adapted one.

    Args:
        unadapted: The model that computes the embeddings.
        adaptation: The statistics of its cameras.
    """

    def __init__(self, unadapted: Embedder, adaptation: Adaptation) -> None:
        modalities = [modality for modality in unadapted.modalities if modality in adaptation]
        super().__init__(unadapted.size, unadapted.dimension, modalities, unadapted.max_batch)
        self.backend, self.precision = unadapted.backend, unadapted.precision
        self.folder, self.trial, self.threads = unadapted.folder, unadapted.trial, unadapted.threads
        self._unadapted, self._adaptation = unadapted, adaptation
        self._means = {modality: np.frombuffer(camera.mean, "<f4") for modality, camera in adaptation.items()}
        if not modalities:
            raise self._not_adapted_to(unadapted.modalities[0])

    @property
    def unadapted(self) -> Embedder:
        return self._unadapted

    def apply_adaptation(self, vectors: Vectors, modality: Modality) -> Vectors:
        return centred(vectors, self._means[self.modality_of([], modality)])

    @property
    def checksum(self) -> str:
        return adapted_checksum(self._unadapted.checksum)

    def calibration(self) -> Calibration | None:
        stored = self._unadapted.calibration()
        return adapted_calibration(stored, self._adaptation) if stored else None

    def close(self) -> None:
        self._unadapted.close()

    def modality_of(
        self, sources: Sequence[ImageSource], modality: Modality | None, option: str = "modality"
    ) -> Modality:
        """A picture's modality is no easier to guess because only one was adapted."""
        if modality is None and not sources:
            return self.modalities[0]
        chosen = self._unadapted.modality_of(sources, modality, option)
        if chosen not in self.modalities:
            raise self._not_adapted_to(chosen)
        return chosen

    def _not_adapted_to(self, modality: Modality) -> ReidError:
        return ReidError(
            f"{self.folder} is adapted to no {modality} camera. Use the model that it was made from, or add that "
            f"camera with: reid-fast adapt {self.folder} CROPS --modality {modality} --out NEW"
        )

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        vectors = self._finite(self._unadapted.embed_pixels(pixels, codes))
        for code in np.unique(codes):
            vectors[codes == code] = self.apply_adaptation(vectors[codes == code], MODALITIES[code])
        return vectors

    def _embed_rects(self, frame: Frame, rects: Rects, modality: Modality, color: Color) -> Vectors:
        return self.apply_adaptation(self._unadapted._embed_rects(frame, rects, modality, color), modality)


def why_incomparable(stored_name: str, stored_checksum: str, model: Embedder) -> str:
    """Why a model cannot use the vectors of a gallery or a record, in words that follow "holds"."""
    name = storable_name(model.folder)
    if stored_checksum == model.unadapted.checksum:
        theirs, ours = "not adapted", "adapted to a camera"
    elif stored_checksum == adapted_checksum(model.checksum):
        theirs, ours = "adapted to a camera", "not adapted"
    else:
        theirs, ours = f"weights {stored_checksum[:12]}", f"weights {model.checksum[:12]}"
    return f"vectors of {stored_name} ({theirs}), which cannot be compared with those of {name} ({ours})"
