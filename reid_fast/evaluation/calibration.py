"""Measuring, on people that a model was not trained on, how strangers score and how small a person may be."""

import math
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
from reid_fast.data.dataset import Dataset, Sample, SeenTogether, identities_of
from reid_fast.data.fingerprints import without_training_people
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import decode, to_intensity
from reid_fast.data.runs import data_of, validation_samples
from reid_fast.data.tracks import are_apart
from reid_fast.embedder import Embedder
from reid_fast.evaluation.census import Census, Look, group_tracks, strangers_among, tracks_with_strangers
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
    people: NDArray[np.intp]  # a number for each identity, the same in both modalities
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
    return calibrate(model, samples, rate, dataset.seen_together)


def calibrate_on_validation(model: Embedder, rate: float) -> Calibration:
    """Measure on the people whom the model's run held out, or take a bundle's stored measurement of them.

    Args:
        model: A loaded run or bundle.
        rate: Of false matches, per picture of an unenrolled person.
    """
    measured = model.calibration()
    if measured is None and has_started(model.folder):
        run = Run.open(model.folder)
        dataset = read_dataset(data_of(run), model.trial)
        measured = calibrate(model, held_out_samples(run, dataset), rate, dataset.seen_together)
    if measured is None:
        raise ReidError(f"{model.folder} came with no calibration. Give people it was not trained on as --data.")
    return replace(measured, rate=rate, from_validation=True)


def held_out_samples(run: Run, dataset: Dataset) -> list[Sample]:
    """The images of `dataset`, the run's own data, on which its threshold is measured.

    Unlinked tracks show few pairs of known strangers, so there the test recordings are used too.
    """
    samples = validation_samples(run, dataset)
    if dataset.seen_together is None:
        return samples
    return without_training_people([*samples, *samples_of(dataset.protocols)], dataset, run.folder)


def calibrate(
    model: Embedder, samples: Sequence[Sample], rate: float, seen_together: SeenTogether | None = None
) -> Calibration:
    """Measure on these pictures.

    Args:
        model: The model to calibrate.
        samples: Pictures of people whom it was not trained on.
        rate: Of false matches, per picture of an unenrolled person.
        seen_together: Their data set's. With it, only tracks that were seen together are compared.
    """
    rng = np.random.default_rng(0)
    names = [str(name) for name in rng.permutation(identities_of(samples))]
    if seen_together is None:
        names = names[:MAX_PEOPLE]
        census = Census.of_labelled(len(names))
    else:
        names = tracks_with_strangers(names, seen_together, MAX_PEOPLE)
        census = Census(strangers_among(names, seen_together), np.arange(len(names)))
    numbers = {name: k for k, name in enumerate(names)}
    embedded, min_height, looks = [], {}, dict[int, Look]()
    for modality in model.modalities:
        rows = _equally_many_each([s for s in samples if s.modality == modality and s.identity in numbers], rng)
        people = np.array([numbers[row[0].identity] for row in rows], np.intp)
        strangers = census.strangers[np.ix_(people, people)]
        if len(rows) >= _MIN_PEOPLE and strangers.any():
            vectors = embed_samples(model, [sample for row in rows for sample in row])
            vectors = vectors.reshape(len(rows), -1, model.dimension)
            embedded.append(Embedded(modality, people, vectors))
            min_height[modality] = _min_height(model, rows, vectors, strangers, are_tracks=seen_together is not None)
            for number, row, own in zip(people.tolist(), rows, vectors, strict=True):
                looks.setdefault(number, Look(row[0].camera, own.mean(axis=0)))
    if seen_together is not None:
        if looks:
            census = census._replace(person_of=group_tracks(looks, census.strangers))
        if len(set(census.person_of[list(looks)])) < _MIN_PEOPLE:
            raise ReidError(
                f"Calibration needs three or more different people, and the {len(identities_of(samples))} held-out "
                "tracks are not known to show so many. Only tracks that were seen together count as strangers. "
                "Harvest another recording, with several people in view at once, and give it --split test."
            )
    if not embedded:
        raise ReidError("Calibration needs three or more held-out people with two pictures each. Give more as --data.")
    return calibrate_vectors(embedded, rate, min_height, census)


def calibrate_vectors(
    embedded: Sequence[Embedded], rate: float, min_height: dict[Modality, int], census: Census | None = None
) -> Calibration:
    """Measure on pictures that are already embedded, given once for each modality.

    Without a `census`, every number in their `people` is another person.
    """
    identities = np.concatenate([each.people for each in embedded])
    census = census or Census.of_labelled(identities.max() + 1)
    pairs = [
        _measure_pair(query, enrolled, census)
        for query, enrolled in product(embedded, repeat=2)
        if census.strangers[np.ix_(query.people, enrolled.people)].any()
    ]
    subspaces = {each.modality: measure_subspace(each.vectors, census.person_of[each.people]) for each in embedded}
    return Calibration(rate, len(np.unique(census.person_of[identities])), pairs, min_height, subspaces=subspaces)


def describe_reach(calibration: Calibration) -> str:
    """What a calibration on unlinked tracks rests on, and how far that goes. The number of tracks does not tell."""
    lines = [f"The threshold rests on model-labelled tracks that count as {calibration.people} people."]
    for pair in calibration.pairs:
        enrolled = int(calibration.rate * pair.comparisons)
        reach = f"{enrolled:,} enrolled at a false-match rate of {100 * calibration.rate:.3g}%"
        if not enrolled:
            reach = f"a false-match rate of {math.ceil(1000 / pair.comparisons) / 10:g}% with one person enrolled"
        lines.append(f"  {pair.query} against {pair.enrolled}: {pair.comparisons:,} pairs of strangers support {reach}")
    if any(calibration.rate * pair.comparisons < 1 for pair in calibration.pairs):
        lines.append(
            "To get names, set such a rate with: reid-fast gallery calibrate --rate. For a lower one, harvest more "
            "people who are in view together, with --split test, and build again."
        )
    return "\n".join(lines)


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


def _measure_pair(query: Embedded, enrolled: Embedded, census: Census) -> Pair:
    """Compare every query picture with every stranger, as if enrolled with 1, 2, 4 ... of their pictures."""
    query_rows, enrolled_rows = np.nonzero(census.strangers[np.ix_(query.people, enrolled.people)])
    # (pair of people, query picture, enrolled picture)
    scores = np.tensordot(query.vectors, enrolled.vectors, (2, 2))[query_rows, :, enrolled_rows]
    grid = np.linspace(np.median(scores), scores.max(), _GRID_POINTS, dtype=np.float64)
    people = census.person_of[np.stack([query.people[query_rows], enrolled.people[enrolled_rows]])]
    comparisons = np.unique(people, axis=1).shape[1]  # two people count once, however many tracks they have
    tails = []
    for count in (1 << power for power in range(scores.shape[2].bit_length())):
        best = scores.reshape(len(scores), -1, count).max(axis=2)
        tails.append(Tail(count, *_chances(np.searchsorted(grid, best), people, comparisons)))
    return Pair(query.modality, enrolled.modality, comparisons, grid.tolist(), tails)


def _chances(exceeded: NDArray[np.intp], people: NDArray[np.intp], distinct_pairs: int) -> list[list[float]]:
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
    variance = (len(above) - 1) * (others[:, 1:] / np.maximum(others[:, :1], 1)).var(axis=0)
    trials = np.clip(chance * (1 - chance) / np.maximum(variance, 1e-30), len(above), total[0])
    trials = np.where(chance > 0, trials, distinct_pairs)
    centre = chance + _Z_95**2 / (2 * trials)
    spread = _Z_95 * np.sqrt(chance * (1 - chance) / trials + (_Z_95 / 2 / trials) ** 2)
    low, high = (np.maximum(centre + sign * spread, 0) / (1 + _Z_95**2 / trials) for sign in (-1, 1))
    return [[float(f"{x:.4g}") for x in curve] for curve in (chance, low, high)]


def measure_subspace(vectors: Vectors, person_of: NDArray[np.intp] | None = None) -> Subspace:
    """Fit (person, picture, D) vectors, and cross-validate by person how far new people of these cameras lie out.

    Rows that share a number in `person_of` are one person.
    """
    people, pictures, width = vectors.shape
    numbers = list(range(people)) if person_of is None else person_of.tolist()
    fold_of = {person: place % _FOLDS for place, person in enumerate(dict.fromkeys(numbers))}
    folds = np.array([fold_of[person] for person in numbers])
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


def _min_height(
    model: Embedder, rows: Sequence[Sequence[Sample]], vectors: Vectors, strangers: NDArray[np.bool_], are_tracks: bool
) -> int:
    """The lowest height at which a shrunk picture keeps most of the gap between its own person's and strangers' scores.

    `rows` has the pictures behind the (person, picture, D) `vectors`, and each person's first is the one shrunk.
    `strangers` is (person, person).
    """
    firsts, strangers = [row[0] for row in rows[:_SHRUNK_PEOPLE]], strangers[:_SHRUNK_PEOPLE]
    is_match = np.zeros((len(firsts), len(vectors), vectors.shape[1] - 1), bool)
    for k, first in enumerate(firsts):
        is_match[k, k] = [not are_tracks or are_apart(first, other) for other in rows[k][1:]]
    tallest = max(_HEIGHTS[-1], model.size[0])
    if not (is_match.any() and strangers.any()):
        return tallest

    def separation(queries: Vectors) -> float:
        scores = np.tensordot(queries, vectors[:, 1:], (1, 2))
        return float((scores[is_match].mean() - scores[strangers].mean()) / max(scores[strangers].std(), 1e-9))

    pictures = [decode(sample.path) for sample in firsts]
    if firsts[0].modality == "infrared":  # shrinking would mix a palette's colours
        pictures = [to_intensity(picture) for picture in pictures]
    needed = _KEPT_SEPARATION * separation(vectors[: len(firsts), 0])
    for height in _HEIGHTS:
        if separation(model.embed([_shrunk(p, height) for p in pictures], firsts[0].modality)) >= needed:
            return height
    return tallest


def _shrunk(pixels: Pixels, height: int) -> Pixels:
    scale = min(height / len(pixels), 1)
    size = max(round(scale * pixels.shape[1]), 1), min(height, len(pixels))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
