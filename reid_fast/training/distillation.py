"""Knowledge distillation: the student learns the teacher's similarities. Each image is embedded once, up front."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors
from reid_fast.core.vectors import unit
from reid_fast.data.dataset import Sample
from reid_fast.data.folders import MODALITY_FOLDERS, labelled_by_folder
from reid_fast.evaluation.protocols import embed_samples
from reid_fast.formats.bundle import Bundle, is_bundle
from reid_fast.models.losses import IMPOSSIBLE
from reid_fast.runtime.load import load

_TEMPERATURE = 0.2


def unlabelled_samples(folder: Path, modalities: Sequence[Modality], data: Path) -> list[Sample]:
    """List the crops that only the teacher describes.

    Args:
        folder: Their folder. It may not overlap `data`, whose other folders may show the test identities.
        modalities: Those of the labelled images.
        data: The labelled set's folder.
    """
    if folder.resolve().is_relative_to(data.resolve()) or data.resolve().is_relative_to(folder.resolve()):
        raise ReidError(f"{folder} overlaps {data}, and may show its test people. Keep the unlabelled crops apart.")
    samples = []
    for path, label in labelled_by_folder(folder):
        if label is None and len(modalities) > 1:
            raise ReidError(
                f"{path} could be of either modality. Put it in a folder named {', '.join(MODALITY_FOLDERS)}."
            )
        if label not in (None, *modalities):
            raise ReidError(f"{path} is {label}, and no labelled image is. Take it out of {folder}.")
        samples.append(Sample(path, identity="", modality=label or modalities[0], camera=0))
    return samples


def imported_teacher(teacher: Path) -> Bundle | None:
    """The teacher's bundle if that was built from an ONNX file, and so has no run or PyTorch network behind it."""
    bundle = Bundle.open(teacher) if is_bundle(teacher) else None
    return bundle if bundle and bundle.manifest.is_imported else None


def teacher_vectors(teacher: Path, samples: Sequence[Sample]) -> Vectors:
    """The teacher's embeddings, centred and normalised again: some networks put all of theirs close together.

    Args:
        teacher: A run or a bundle.
        samples: The images to embed.
    """
    with load(teacher) as model:
        vectors = embed_samples(model.unadapted, samples)
    return unit(vectors - vectors.mean(axis=0))


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The KL divergence between the teacher's and the student's softmax over each image's similarities to the rest.

    Args:
        student: (B, any width) descriptors.
        teacher: (B, any width) unit vectors of the same images.
    """
    own = _log_softmax_of_similarities(F.normalize(student.float()))
    return F.kl_div(own, _log_softmax_of_similarities(teacher), reduction="batchmean", log_target=True)


def _log_softmax_of_similarities(units: Tensor) -> Tensor:
    same_image = torch.eye(len(units), dtype=torch.bool, device=units.device)
    return (units @ units.T / _TEMPERATURE).masked_fill(same_image, IMPOSSIBLE).log_softmax(dim=1)
