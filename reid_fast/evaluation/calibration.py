"""Measuring, on people that a model was not trained on, how strangers score and how small a person may be."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Pixels, Vectors
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.preprocess import decode
from reid_fast.embedder import Embedder
from reid_fast.evaluation.protocols import embed_samples
from reid_fast.formats.calibration import Calibration, Pair, Tail

MAX_PEOPLE, _MAX_PICTURES = 400, 16  # the pictures are per person and modality
_SCORES = 200
_HEIGHTS = (16, 24, 32, 48, 64, 96)
_SHRUNK_PEOPLE = 64
_KEPT_SEPARATION = 0.9
_Z = 1.96


def calibrate(model: Embedder, samples: Sequence[Sample], rate: float) -> Calibration:
    rng = np.random.default_rng(0)
    number = {str(name): k for k, name in enumerate(rng.permutation(identities_of(samples))[:MAX_PEOPLE])}
    people, vectors, min_height = {}, {}, {}
    for modality in model.modalities:
        rows = _even_rows([s for s in samples if s.modality == modality and s.identity in number], rng)
        if len(rows) >= 3:
            people[modality] = np.array([number[row[0].identity] for row in rows])
            flat = embed_samples(model, [sample for row in rows for sample in row])
            vectors[modality] = flat.reshape(len(rows), -1, model.dimension)
            min_height[modality] = _min_height(model, [row[0] for row in rows], vectors[modality])
    if not people:
        raise ReidError("Calibration needs three or more held-out people with two pictures each. Give more as --data.")
    pairs = [_pair(a, b, vectors, people) for a, b in product(people, repeat=2)]
    return Calibration(rate, len(np.unique(np.concatenate(list(people.values())))), pairs, min_height)


def _even_rows(samples: Sequence[Sample], rng: np.random.Generator) -> list[list[Sample]]:
    """Equally many pictures of each person: the highest power of two that four in five of them have."""
    of_person = defaultdict(list)
    for row in rng.permutation(len(samples)):
        of_person[samples[row].identity].append(samples[row])
    rows = [row for row in of_person.values() if len(row) >= 2]
    if not rows:
        return []
    count = 1 << int(np.log2(min(np.percentile([len(row) for row in rows], 20), _MAX_PICTURES)))
    return [row[:count] for row in rows if len(row) >= count]


def _pair(
    query: Modality, enrolled: Modality, vectors: dict[Modality, Vectors], people: dict[Modality, NDArray[np.intp]]
) -> Pair:
    asking, known = np.nonzero(people[query][:, None] != people[enrolled])
    # (pair of people, query picture, enrolled picture)
    scores = np.tensordot(vectors[query], vectors[enrolled], (2, 2))[asking, :, known]
    grid = np.linspace(np.median(scores), scores.max(), _SCORES, dtype=np.float64)
    sides, tails = (people[query][asking], people[enrolled][known]), []
    for level in range(scores.shape[2].bit_length()):
        best = scores.reshape(*scores.shape[:2], -1, 1 << level).max(axis=3).reshape(len(scores), -1)
        tails.append(Tail(1 << level, *_chances(np.searchsorted(grid, best), sides)))
    return Pair(query, enrolled, len(asking), grid.tolist(), tails)


def _chances(exceeded: NDArray[np.intp], sides: tuple[NDArray[np.intp], ...]) -> list[list[float]]:
    """The share of comparisons above each score, and its interval. A row of `exceeded` is one pair of people.

    Pictures of one person are far from independent. So the variance comes from leaving each person out in turn,
    and Wilson's interval gets the number of independent trials that would have that variance.
    """
    size, bins = max(side.max() for side in sides) + 1, _SCORES + 1
    counts = sum(np.bincount((side[:, None] * bins + exceeded).ravel(), minlength=size * bins) for side in sides)
    above = np.reshape(counts, (size, bins))[:, ::-1].cumsum(axis=1)[:, ::-1]
    above = above[above[:, 0] > 0]  # (person, score), with all of that person's comparisons first
    total = above.sum(axis=0) / 2
    chance, without = total[1:] / total[0], (total - above)[:, 1:] / (total - above)[:, :1]
    variance = (len(above) - 1) * without.var(axis=0)
    trials = np.clip(chance * (1 - chance) / np.maximum(variance, 1e-30), len(above), total[0])
    trials = np.where(chance > 0, trials, len(exceeded))
    centre, spread = (
        chance + _Z**2 / (2 * trials),
        _Z * np.sqrt(chance * (1 - chance) / trials + (_Z / 2 / trials) ** 2),
    )
    low, high = (np.maximum(centre + sign * spread, 0) / (1 + _Z**2 / trials) for sign in (-1, 1))
    return [[float(f"{x:.4g}") for x in curve] for curve in (chance, low, high)]


def _min_height(model: Embedder, firsts: Sequence[Sample], vectors: Vectors) -> int:
    """The lowest height at which a picture still keeps its own person as far above strangers, within a tenth."""
    firsts, vectors = firsts[:_SHRUNK_PEOPLE], vectors[:_SHRUNK_PEOPLE]
    own = np.eye(len(firsts), dtype=bool)

    def separation(queries: Vectors) -> float:
        scores = np.tensordot(queries, vectors[:, 1:], (1, 2))
        return float((scores[own].mean() - scores[~own].mean()) / max(scores[~own].std(), 1e-9))

    pictures, needed = [decode(sample.path) for sample in firsts], _KEPT_SEPARATION * separation(vectors[:, 0])
    for height in _HEIGHTS:
        if separation(model.embed([_shrunk(p, height) for p in pictures], firsts[0].modality)) >= needed:
            return height
    return max(_HEIGHTS[-1], model.size[0])


def _shrunk(pixels: Pixels, height: int) -> Pixels:
    scale = min(height / len(pixels), 1)
    size = max(round(scale * pixels.shape[1]), 1), min(height, len(pixels))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
