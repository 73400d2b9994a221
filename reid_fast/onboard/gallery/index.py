"""Exact search for the best people, each of whom may have many vectors."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from reid_fast.core.types import Vectors

_SCORES_PER_BLOCK, _SCORES_PER_TILE = 1 << 25, 1 << 18
_SAMPLE, _SAMPLED = 8192, 64  # rows at most, and one in so many at most
_SORTED, _ROUNDING = 2048, 1e-4
_LARGE = 1 << 13  # rows; fewer are not worth opening a session for
# The ONNX graph `c = Gemm(a, b)`, serialised, as importing onnx takes half a second. The tests hold its source.
GEMM = (
    b'\x08\n:7\n\x11\n\x01a\n\x01b\x12\x01c"\x04Gemm:\x00\x12\x01gZ\t\n\x01a\x12\x04\n\x02\x08\x01'
    b"Z\t\n\x01b\x12\x04\n\x02\x08\x01b\t\n\x01c\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\x13"
)

Rows = NDArray[np.intp]
Product = Callable[[Vectors, Vectors], Vectors]


class Index:
    def __init__(self, dimension: int) -> None:
        self.names: list[str] = []
        self.size = 0
        self._number_of: dict[str, int] = {}
        self._vectors = np.empty((0, dimension), np.float32)
        self._people = np.empty(0, np.intp)  # each row's
        self._sample = np.empty(0, np.intp)  # one row each of the first few thousand people

    def reserve(self, more: int) -> None:
        if self.size + more > len(self._vectors):
            room = max(self.size + more, len(self._vectors) * 3 // 2)
            vectors, people = np.empty((room, self._vectors.shape[1]), np.float32), np.empty(room, np.intp)
            vectors[: self.size], people[: self.size] = self._vectors[: self.size], self._people[: self.size]
            self._vectors, self._people = vectors, people

    def extend(self, names: Sequence[str], vectors: Vectors) -> None:
        """Another thread may be searching: rows only count once they are whole."""
        self.reserve(len(names))
        firsts = []
        for row, name in enumerate(names, self.size):
            if self._number_of.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
                firsts.append(row)
        if firsts and len(self._sample) < _SAMPLE:
            self._sample = np.append(self._sample, firsts[:_SAMPLE])
        rows = slice(self.size, self.size + len(names))
        self._vectors[rows], self._people[rows] = vectors, [self._number_of[name] for name in names]
        self.size = rows.stop

    def counts(self) -> Rows:
        """Each person's number of vectors."""
        size = self.size
        return np.bincount(self._people[:size])

    def search(self, queries: Vectors, k: int) -> Iterator[list[tuple[str, float]]]:
        """For each query, the best `k` people, with the score of each one's best vector."""
        size = self.size
        vectors, sample = self._vectors[:size], self._sample[self._sample < size][: max(size // _SAMPLED, 4 * k)]
        # A power of two fills the product's registers. Numbers of 16 bits sort in linear time.
        block = min(max(_SCORES_PER_BLOCK >> size.bit_length(), 1), 1 << 16)
        product = _narrow_product() if size >= _LARGE and len(queries) > 1 else np.matmul
        for start in range(0, len(queries), block):
            columns = np.ascontiguousarray(queries[start : start + block].T, np.float32)
            # The k-th best of some different people rules out nearly every other row.
            floors = np.full(columns.shape[1], -np.inf, np.float32)
            if len(sample) >= k:
                floors = np.partition(product(vectors[sample], columns), -k, axis=0)[-k] - np.float32(_ROUNDING)
            asker, rows, scores = _above(vectors, columns, floors, product)
            order = np.argsort(asker, kind="stable")
            people, scores = self._people[rows[order]], scores[order]
            for low, high in pairwise(np.searchsorted(asker[order], np.arange(len(floors) + 1))):
                yield self._best(people[low:high], scores[low:high], k)

    def _best(self, people: Rows, values: Vectors, k: int) -> list[tuple[str, float]]:
        if len(people) > _SORTED:  # few people with many vectors each: one pass is cheaper than sorting
            peaks = np.full(len(self.names), -np.inf, np.float32)
            np.maximum.at(peaks, people, values)
            people = np.flatnonzero(peaks > -np.inf)
            values = peaks[people]
        best: dict[int, float] = {}
        for at in np.argsort(-values):
            best.setdefault(people[at], values[at])
            if len(best) == k:
                break
        return [(self.names[person], float(score)) for person, score in best.items()]


@functools.cache
def _narrow_product() -> Product:
    """ONNX Runtime's. For more than one query, NumPy's BLAS first copies every vector into a layout of its own."""
    from reid_fast.runtime.backends.cpu.onnx_runtime import open_session

    session = open_session(GEMM)
    return lambda a, b: session.run(None, {"a": a, "b": b})[0]


def _above(
    vectors: Vectors, columns: Vectors, floors: Vectors, product: Product
) -> tuple[NDArray[np.uint16], Rows, Vectors]:
    """The query, row and score of each product that reaches its query's floor. A tile is filtered while in cache."""
    step, found = max(_SCORES_PER_TILE // len(floors), 64), []
    limits = np.tile(floors, min(step, len(vectors)))  # broadcasting over short rows is several times slower
    for start in range(0, max(len(vectors), 1), step):
        tile = product(vectors[start : start + step], columns).ravel()
        places = np.flatnonzero(tile >= limits[: len(tile)])
        found.append((places + start * len(floors), tile[places]))
    places, scores = map(np.concatenate, zip(*found, strict=True))
    rows, asker = np.divmod(places, len(floors))
    return asker.astype(np.uint16), rows, scores
