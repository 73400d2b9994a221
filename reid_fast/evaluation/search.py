"""Finding each query's nearest crops in a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reid_fast.core.types import Color, Modality, Vectors
from reid_fast.data.dataset import Sample
from reid_fast.data.folders import labelled_by_folder
from reid_fast.embedder import Embedder
from reid_fast.evaluation.protocols import embed_samples


@dataclass(frozen=True)
class RankedImage:
    """A gallery image, and the cosine between it and the query."""

    path: Path
    score: float


@dataclass(frozen=True)
class QueryResult:
    """A query image and its nearest gallery images, best first."""

    query: Path
    matches: list[RankedImage]


def gallery_samples(model: Embedder, folder: Path, modality: Modality | None) -> list[Sample]:
    """The images under `folder`, in the `modality` given, or else in the one that their folders name."""
    return [
        Sample(path, identity="", modality=model.modality_of([path], modality or label, "--gallery-modality"), camera=0)
        for path, label in labelled_by_folder(folder)
    ]


def search(
    model: Embedder, queries: Sequence[Sample], gallery: Sequence[Sample], top: int, color: Color = "rgb"
) -> list[QueryResult]:
    """Rank the gallery for each query.

    Args:
        model: A loaded run or bundle.
        queries: The images to look for.
        gallery: The images to look among.
        top: How many to keep for each query.
        color: `black-hot` if the queries are thermal pictures in which hot is dark.
    """
    return rank_images(model, [query.path for query in queries], embed_samples(model, queries, color), gallery, top)


def rank_images(
    model: Embedder, paths: Sequence[Path], vectors: Vectors, gallery: Sequence[Sample], top: int
) -> list[QueryResult]:
    """`search` for queries that have been embedded: `vectors` has a row for each of the `paths`."""
    gallery_vectors, results = embed_samples(model, gallery), []
    for path, vector in zip(paths, vectors, strict=True):
        scores = gallery_vectors @ vector
        best = np.argsort(-scores, kind="stable")[:top]
        results.append(QueryResult(path, [RankedImage(gallery[row].path, float(scores[row])) for row in best]))
    return results
