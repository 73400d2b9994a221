"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), with sparse matrices so that no N x N one is stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from reid_fast.core.types import Vectors

_VALUES_PER_BLOCK = 1 << 23


def reranked_distances(
    vectors: Vectors, query: NDArray[Any], gallery: NDArray[Any], k1: int = 20, k2: int = 6, blend: float = 0.3
) -> Iterator[Vectors]:
    """The (query, gallery) matrix of re-ranked distances, some rows at a time.

    Args:
        vectors: Unit vectors, all of which serve as neighbours.
        query: The rows of `vectors` that are queries.
        gallery: The rows that are the gallery.
        k1: The size of the neighbourhood in which neighbours have to be reciprocal.
        k2: The number of neighbours whose encodings are averaged (local query expansion).
        blend: The paper's lambda: the weight of the original distance against the Jaccard distance.
    """
    nearest, farthest = _neighbours(vectors, min(k1 + 1, len(vectors)))
    wide = _reciprocal(nearest)  # the paper's R(p, k1)
    narrow = _reciprocal(nearest[:, : round(k1 / 2) + 1])  # R(q, k1 / 2)

    # A reciprocal neighbour brings its own narrow set along if over two thirds of that set are shared.
    shared = (wide @ narrow.T).multiply(wide).tocsr()
    shared.data = (3 * shared.data > 2 * np.diff(narrow.indptr)[shared.indices]).astype(np.float32)
    rows, columns = (wide + shared @ narrow).nonzero()
    pairs = max(_VALUES_PER_BLOCK // vectors.shape[1], 1)
    parts = [slice(start, start + pairs) for start in range(0, len(rows), pairs)]
    cosines = np.concatenate([np.einsum("ij,ij->i", vectors[rows[part]], vectors[columns[part]]) for part in parts])
    weights = np.exp(-(2 - 2 * cosines) / farthest[rows])
    encoding = sparse.csr_array((weights / np.bincount(rows, weights)[rows], (rows, columns)), shape=wide.shape)
    encoding = _as_matrix(nearest[:, :k2]) @ encoding / nearest[:, :k2].shape[1]

    # The Jaccard distance needs only the columns in which the query's encoding is not zero.
    by_column = encoding[gallery].tocsc()
    gallery_vectors = vectors[gallery]
    block = max(_VALUES_PER_BLOCK // len(gallery), 1)
    for part in (query[start : start + block] for start in range(0, len(query), block)):
        distances = blend * (2 - 2 * vectors[part] @ gallery_vectors.T) / farthest[part, None]
        for out, row in zip(distances, part, strict=True):
            own = slice(encoding.indptr[row], encoding.indptr[row + 1])
            theirs = by_column[:, encoding.indices[own]]
            smaller = np.minimum(theirs.data, np.repeat(encoding.data[own], np.diff(theirs.indptr)))
            overlap = np.bincount(theirs.indices, smaller, minlength=len(gallery))
            out += (1 - blend) * (1 - overlap / (2 - overlap))
        yield distances


def _neighbours(vectors: Vectors, count: int) -> tuple[NDArray[Any], Vectors]:
    """Each row's nearest rows, itself first, and its largest squared distance."""
    nearest, farthest = [], []
    block = max(_VALUES_PER_BLOCK // len(vectors), 1)
    for start in range(0, len(vectors), block):
        distances = 2 - 2 * vectors[start : start + block] @ vectors.T
        farthest.append(np.maximum(distances.max(axis=1), 1e-12))
        np.fill_diagonal(distances[:, start:], -1)
        best = np.argpartition(distances, count - 1, axis=1)[:, :count]
        nearest.append(np.take_along_axis(best, np.argsort(np.take_along_axis(distances, best, 1), axis=1), 1))
    return np.concatenate(nearest), np.concatenate(farthest)


def _as_matrix(nearest: NDArray[Any]) -> Any:
    """A sparse square matrix with a one for each row's neighbours."""
    count, k = nearest.shape
    starts = np.arange(0, count * k + 1, k)
    return sparse.csr_array((np.ones(count * k, np.float32), nearest.flatten(), starts), shape=(count, count))


def _reciprocal(nearest: NDArray[Any]) -> Any:
    matrix = _as_matrix(nearest)
    return matrix.multiply(matrix.T).tocsr()
