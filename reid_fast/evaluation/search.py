"""Finding each query's best matches in a folder of crops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Color, Modality
from reid_fast.data.dataset import Sample
from reid_fast.data.folders import MODALITY_FOLDERS, images_under
from reid_fast.embedder import Embedder
from reid_fast.evaluation.protocols import embed_samples


@dataclass(frozen=True)
class Match:
    path: Path
    score: float  # the cosine


@dataclass(frozen=True)
class Result:
    query: Path
    matches: list[Match]


def pictures(path: Path) -> list[Path]:
    """The file itself, or the images at any depth in the folder."""
    if not path.exists():
        raise ReidError(f"There is no file or folder {path}. Check the path.")
    found = images_under(path) if path.is_dir() else [path]
    if not found:
        raise ReidError(f"{path} holds no images. Give a folder of person crops.")
    return found


def labelled_by_folder(folder: Path) -> Iterator[tuple[Path, Modality | None]]:
    """A folder named after a modality labels the images in it, as in the own-data layout."""
    above = folder.resolve().parts[-2:]
    for path in pictures(folder):
        names = (*above, *path.relative_to(folder).parts[:-1])
        labels = [MODALITY_FOLDERS[name.lower()] for name in names if name.lower() in MODALITY_FOLDERS]
        yield path, labels[-1] if labels else None


def gallery_samples(model: Embedder, folder: Path, modality: Modality | None) -> list[Sample]:
    return [
        as_sample(model, path, modality or label, "--gallery-modality") for path, label in labelled_by_folder(folder)
    ]


def as_sample(model: Embedder, path: Path, modality: Modality | None, option: str) -> Sample:
    return Sample(path, identity="", modality=model.modality_of([path], modality, option), camera=0)


def search(
    model: Embedder, queries: Sequence[Sample], gallery: Sequence[Sample], top: int, color: Color = "rgb"
) -> list[Result]:
    query_vectors, gallery_vectors = embed_samples(model, queries, color), embed_samples(model, gallery)
    results = []
    for query, vector in zip(queries, query_vectors, strict=True):
        scores = gallery_vectors @ vector
        best = np.argsort(-scores, kind="stable")[:top]
        results.append(Result(query.path, [Match(gallery[row].path, float(scores[row])) for row in best]))
    return results
