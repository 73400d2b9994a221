"""Trained weights, from a run or from the bundle that carries them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality
from reid_fast.formats.bundle import WEIGHTS, Bundle, is_bundle
from reid_fast.formats.networks import ModelConfig
from reid_fast.formats.run import Run
from reid_fast.models.reference import Reference
from reid_fast.models.registry import load_network


@dataclass(frozen=True)
class Trained:
    config: ModelConfig
    weights: Path
    modalities: tuple[Modality, ...]
    trial: int
    run: Run | None = None
    bundle: Bundle | None = None

    @classmethod
    def open(cls, folder: Path) -> "Trained":
        if is_bundle(folder):
            bundle = Bundle.open(folder)
            return cls(
                bundle.manifest.model, bundle.file(WEIGHTS), bundle.modalities, bundle.manifest.trial, bundle=bundle
            )
        run = Run.open(folder)
        return cls(run.recipe.model, run.weights, tuple(run.record.modalities), run.recipe.trial, run)

    def reference(self, device: torch.device | str, modality: Modality | None = None) -> Reference:
        if modality not in (None, *self.modalities):
            raise ReidError(f"The model was not trained on {modality!r} images. Choose {' or '.join(self.modalities)}.")
        modalities = (modality,) if modality else self.modalities
        reference = Reference(load_network(self.config, modalities, self.weights).to(device), modalities)
        reference.folder, reference.weights, reference.trial = self.weights.parent, self.weights, self.trial
        return reference
