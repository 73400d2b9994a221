"""Learning from a teacher which pictures are alike. The teacher sees each picture once, before the first step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Vectors
from reid_fast.data.dataset import Sample
from reid_fast.data.folders import MODALITY_FOLDERS
from reid_fast.evaluation.protocols import embed_samples
from reid_fast.evaluation.search import labelled_by_folder
from reid_fast.runtime.load import load

_TEMPERATURE = 0.2


def unlabelled_samples(folder: Path, modalities: Sequence[Modality], data: Path) -> list[Sample]:
    """Crops of anyone, from apart from the labelled set: that may hold more pictures of its test people."""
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


def teacher_vectors(teacher: Path, samples: Sequence[Sample]) -> Vectors:
    """Centred, since some networks put all their embeddings close together."""
    with load(teacher) as model:
        vectors = embed_samples(model, samples)
    vectors -= vectors.mean(axis=0)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """How far each picture's ranking of the others in the batch is from the teacher's. The widths may differ."""
    itself = torch.eye(len(student), dtype=torch.bool, device=student.device)
    own, taught = (
        (x @ x.T / _TEMPERATURE).masked_fill(itself, -1e4).log_softmax(dim=1)
        for x in (F.normalize(student.float()), teacher)
    )
    return F.kl_div(own, taught, reduction="batchmean", log_target=True)
