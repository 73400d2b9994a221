"""Measuring, on people that a model was not trained on, how strangers score and how small a person may be."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Modality, Pixels, Vectors
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.fingerprints import without_training_people
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import decode, to_intensity
from reid_fast.data.runs import data_of, validation_samples
from reid_fast.embedder import Embedder
from reid_fast.evaluation.protocols import embed_samples, samples_of
from reid_fast.formats.calibration import Calibration, Pair, Subspace, Tail
from reid_fast.formats.run import Run, has_started

_MIN_PEOPLE, MAX_PEOPLE = 3, 400
_MAX_PICTURES = 16  # per person and modality
_GRID_POINTS = 200  # the scores at which the chance of a false match is stored
_HEIGHTS = (24, 32, 48, 64, 96)
_SHRUNK_PEOPLE = 64
_KEPT_SEPARATION = 2 / 3  # a small picture scores lower against everyone, so it is missed sooner than mistaken
_MAX_AXES, _FOLDS = 32, 8
_MAX_FITTED = 800  # pictures, which keeps the decompositions quick however wide the vectors are
_MIN_DEVIATION = 0.1  # of log distances: a handful of people can agree by chance
_Z_95 = 1.96


class Embedded(NamedTuple):
    """The held-out people's pictures of one modality."""

    modality: Modality
    people: NDArray[np.intp]  # a number for each person, the same in both modalities
    vectors: Vectors  # (person, picture, D)


def calibrate_on_dataset(model: Embedder, data: Path, rate: float, everyone: bool = False) -> Calibration:
    """Measure on a data set's test people, leaving out any whom the model was trained on.

    Args:
        model: The model to calibrate.
        data: The data set, in any layout.
        rate: Of false matches, per picture of an unenrolled person.
        everyone: Whether to use the set's training split too.
    """
    dataset = read_dataset(data, model.trial)
    offered = [*samples_of(dataset.protocols), *(dataset.train if everyone else ())]
    samples = without_training_people(offered, dataset, model.folder)
    if len(identities_of(samples)) < _MIN_PEOPLE <= len(identities_of(offered)):
        raise ReidError(
            f"The model was trained on all but {len(identities_of(samples))} of these people of {data}, or on people "
            "with the same labels there. Give other people as --data, under labels of their own."
        )
    return calibrate(model, samples, rate)


def calibrate_on_validation(model: Embedder, rate: float) -> Calibration:
    """Measure on the people whom the model's run held out, or take a bundle's stored measurement of them.

    Args:
        model: A loaded run or bundle.
        rate: Of false matches, per picture of an unenrolled person.
    """
    measured = model.calibration()
    if measured is None and has_started(model.folder):
        run = Run.open(model.folder)
        measured = calibrate(model, validation_samples(run, read_dataset(data_of(run), model.trial)), rate)
    if measured is None:
        raise ReidError(f"{model.folder} came with no calibration. Give people it was not trained on as --data.")
    return replace(measured, rate=rate, from_validation=True)


def calibrate(model: Embedder, samples: Sequence[Sample], rate: float) -> Calibration:
    """Measure on these pictures.

    Args:
        model: The model to calibrate.
        samples: Pictures of people whom it was not trained on.
        rate: Of false matches, per picture of an unenrolled person.
    """
    rng = np.random.default_rng(0)
    numbers = {str(name): k for k, name in enumerate(rng.permutation(identities_of(samples))[:MAX_PEOPLE])}
    embedded, min_height = {}, {}
    for modality in model.modalities:
        rows = _equally_many_each([s for s in samples if s.modality == modality and s.identity in numbers], rng)
        if len(rows) >= _MIN_PEOPLE:
            vectors = embed_samples(model, [sample for row in rows for sample in row])
            vectors = vectors.reshape(len(rows), -1, model.dimension)
            embedded[modality] = Embedded(modality, np.array([numbers[row[0].identity] for row in rows]), vectors)
            min_height[modality] = _min_height(model, [row[0] for row in rows], vectors)
    if not embedded:
        raise ReidError("Calibration needs three or more held-out people with two pictures each. Give more as --data.")
    return calibrate_vectors(list(embedded.values()), rate, min_height)


def calibrate_vectors(embedded: Sequence[Embedded], rate: float, min_height: dict[Modality, int]) -> Calibration:
    """Measure on pictures that are already embedded, given once for each modality."""
    pairs = [_measure_pair(query, enrolled) for query, enrolled in product(embedded, repeat=2)]
    people = np.unique(np.concatenate([each.people for each in embedded]))
    subspaces = {each.modality: measure_subspace(each.vectors) for each in embedded}
    return Calibration(rate, len(people), pairs, min_height, subspaces=subspaces)


def _equally_many_each(samples: Sequence[Sample], rng: np.random.Generator) -> list[list[Sample]]:
    """A row of pictures for each person. Its length is the highest power of two that four in five people reach."""
    of_person = defaultdict(list)
    for row in rng.permutation(len(samples)):
        of_person[samples[row].identity].append(samples[row])
    rows = [row for row in of_person.values() if len(row) >= 2]
    if not rows:
        return []
    count = 1 << int(np.log2(min(np.percentile([len(row) for row in rows], 20), _MAX_PICTURES)))
    return [row[:count] for row in rows if len(row) >= count]


def _measure_pair(query: Embedded, enrolled: Embedded) -> Pair:
    """Compare every query picture with every other person, as if enrolled with 1, 2, 4 ... of their pictures."""
    query_rows, enrolled_rows = np.nonzero(query.people[:, None] != enrolled.people)
    # (pair of people, query picture, enrolled picture)
    scores = np.tensordot(query.vectors, enrolled.vectors, (2, 2))[query_rows, :, enrolled_rows]
    grid = np.linspace(np.median(scores), scores.max(), _GRID_POINTS, dtype=np.float64)
    people = np.stack([query.people[query_rows], enrolled.people[enrolled_rows]])
    tails = []
    for count in (1 << power for power in range(scores.shape[2].bit_length())):
        best = scores.reshape(len(scores), -1, count).max(axis=2)
        tails.append(Tail(count, *_chances(np.searchsorted(grid, best), people)))
    return Pair(query.modality, enrolled.modality, len(scores), grid.tolist(), tails)


def _chances(exceeded: NDArray[np.intp], people: NDArray[np.intp]) -> list[list[float]]:
    """The share of comparisons above each point of the grid, and the ends of its 95% interval.

    `exceeded` is (pair of people, comparison): how many points each score exceeds. `people` is (2, pair of people).
    Pictures of one person are far from independent. So the variance is the jackknife's, leaving out each person in
    turn, and Wilson's interval gets the number of independent trials that would have that variance.
    """
    size, bins = people.max() + 1, _GRID_POINTS + 1
    histograms = sum(np.bincount((side[:, None] * bins + exceeded).ravel(), minlength=size * bins) for side in people)
    # (person, 1 + point): the number of that person's comparisons, and then of those above each point
    above = np.reshape(histograms, (size, bins))[:, ::-1].cumsum(axis=1)[:, ::-1]
    above = above[above[:, 0] > 0]
    total = above.sum(axis=0) / 2  # a comparison counts for both of its people
    chance = total[1:] / total[0]
    others = total - above
    variance = (len(above) - 1) * (others[:, 1:] / others[:, :1]).var(axis=0)
    trials = np.clip(chance * (1 - chance) / np.maximum(variance, 1e-30), len(above), total[0])
    trials = np.where(chance > 0, trials, len(exceeded))
    centre = chance + _Z_95**2 / (2 * trials)
    spread = _Z_95 * np.sqrt(chance * (1 - chance) / trials + (_Z_95 / 2 / trials) ** 2)
    low, high = (np.maximum(centre + sign * spread, 0) / (1 + _Z_95**2 / trials) for sign in (-1, 1))
    return [[float(f"{x:.4g}") for x in curve] for curve in (chance, low, high)]


def measure_subspace(vectors: Vectors) -> Subspace:
    """Fit (person, picture, D) vectors, and cross-validate by person how far new people of these cameras lie out."""
    people, pictures, width = vectors.shape
    folds = np.arange(people) % min(people, _FOLDS)
    count = min(_MAX_AXES, width // 4, np.count_nonzero(folds) * pictures // 4)
    fitted = vectors[:, : max(_MAX_FITTED // people, 1)]
    subspaces = [_principal_subspace(fitted[folds != fold].reshape(-1, width), count) for fold in np.unique(folds)]
    distances = np.concatenate([s.novelty(vectors[folds == k].reshape(-1, width)) for k, s in enumerate(subspaces)])
    # One fold's fit is kept: a fit to everyone would lie nearer to new people than the distances just measured.
    return replace(subspaces[0], usual=float(distances.mean()), deviation=max(float(distances.std()), _MIN_DEVIATION))


def _principal_subspace(vectors: Vectors, count: int) -> Subspace:
    """With no scale yet, so that its novelty is the log squared distance itself."""
    mean = vectors.mean(axis=0)
    axes = np.linalg.svd(vectors - mean, full_matrices=False)[2][:count]
    return Subspace(mean.astype("<f4").tobytes(), axes.astype("<f4").tobytes(), usual=0.0, deviation=1.0)


def _min_height(model: Embedder, firsts: Sequence[Sample], vectors: Vectors) -> int:
    """The lowest height at which a shrunk picture keeps most of the gap between its own person's and strangers' scores.

    `firsts` has the picture behind each person's first vector.
    """
    firsts, vectors = firsts[:_SHRUNK_PEOPLE], vectors[:_SHRUNK_PEOPLE]
    own = np.eye(len(firsts), dtype=bool)

    def separation(queries: Vectors) -> float:
        scores = np.tensordot(queries, vectors[:, 1:], (1, 2))
        return float((scores[own].mean() - scores[~own].mean()) / max(scores[~own].std(), 1e-9))

    pictures = [decode(sample.path) for sample in firsts]
    if firsts[0].modality == "infrared":  # shrinking would mix a palette's colours
        pictures = [to_intensity(picture) for picture in pictures]
    needed = _KEPT_SEPARATION * separation(vectors[:, 0])
    for height in _HEIGHTS:
        if separation(model.embed([_shrunk(p, height) for p in pictures], firsts[0].modality)) >= needed:
            return height
    return max(_HEIGHTS[-1], model.size[0])


def _shrunk(pixels: Pixels, height: int) -> Pixels:
    scale = min(height / len(pixels), 1)
    size = max(round(scale * pixels.shape[1]), 1), min(height, len(pixels))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
