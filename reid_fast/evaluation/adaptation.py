"""Measuring a camera on unlabelled crops, and scoring a model as if it were adapted to each of a data set's cameras."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from reid_fast.core.errors import ReidError
from reid_fast.core.progress import progress
from reid_fast.core.types import Color, Modality, Pixels, Vectors
from reid_fast.data.dataset import Protocol, Sample
from reid_fast.data.preprocess import ImageSource, preprocess_batch, preprocess_crop
from reid_fast.embedder import Embedder, batches
from reid_fast.evaluation.calibration import measure_subspace
from reid_fast.evaluation.protocols import Scores, embed_samples, require_matchable, samples_of, score
from reid_fast.formats.adaptation import CLOSEST_SHARE, CameraStatistics, centred

T = TypeVar("T")

MIN_CROPS, MAX_CROPS = 40, 1000
MIN_PEOPLE = 5
_SAME_PERSON = 3  # the distance within which two crops pass for one person, as a multiple of a mirrored crop's
_GROUPS = 8  # of similar crops, which stand for people where the subspace is cross-validated
_NOVELTY_ALLOWED = 1  # deviations: new people, and the cameras that share a gallery, lie up to this much further out


def measure_camera(
    model: Embedder, crops: Sequence[ImageSource], modality: Modality, color: Color = "rgb"
) -> CameraStatistics:
    """Embed one camera's crops and measure them. Too few crops, or crops of too few people, are refused.

    Args:
        model: One that is not adapted.
        crops: Paths or arrays, each of one person. Of more than `MAX_CROPS`, that many are taken, evenly spread.
        modality: The camera's.
        color: As for `Embedder.embed`.
    """
    if len(crops) < MIN_CROPS:
        raise ReidError(
            f"There are {len(crops)} {modality} crops, and adapting takes at least {MIN_CROPS}. "
            "Give a few hundred, of twenty people or more."
        )
    chosen = evenly_spread(crops, MAX_CROPS)
    vectors, of_mirrored = embed_with_mirrored(model, chosen, modality, color)
    people = estimate_people(vectors, of_mirrored)
    if people < MIN_PEOPLE:
        raise ReidError(
            f"To this model the {modality} crops vary as little as those of {people:.1f} people, and adapting takes at "
            f"least {MIN_PEOPLE}: the mean of so few would erase their looks. Give crops of twenty people or more, "
            "with about as many of each. If these are such crops, the model needs training on this kind of camera."
        )
    return statistics_of(vectors, people)


def evenly_spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or `most` from the first to the last."""
    return [items[row] for row in np.linspace(0, len(items) - 1, min(len(items), most), dtype=int)]


def embed_with_mirrored(
    model: Embedder, crops: Sequence[ImageSource], modality: Modality, color: Color = "rgb"
) -> tuple[Vectors, Vectors]:
    """The embeddings of the crops, and those of the same crops mirrored and framed a little differently."""

    def mirrored(pixels: Pixels) -> Pixels:
        height, width = model.size
        return preprocess_crop(pixels[height // 16 :, width // 8 :][:, ::-1], model.size, "visible")

    vectors, of_mirrored = np.empty((2, len(crops), model.dimension), np.float32)
    with progress("Embedding", len(crops)) as report:
        for rows in batches(len(crops), model.max_batch):
            modalities = [modality] * len(crops[rows])
            pixels = preprocess_batch(crops[rows], model.size, modalities, color, model.threads)
            vectors[rows] = model.embed(pixels, modality)
            of_mirrored[rows] = model.embed(map(mirrored, pixels), modality)
            report(rows.stop, "")
    return vectors, of_mirrored


def estimate_people(vectors: Vectors, of_mirrored: Vectors) -> float:
    """Roughly how many people the crops show: one over the chance that two crops pass for the same person.

    A crop and its mirror image surely show one person, which gives the scale for any model and camera. Where one
    person fills most of the crops, the others count for little, as they do in the mean.
    """
    to_mirrored = float(np.median(1 - (vectors * of_mirrored).sum(axis=1)))
    passes_for_same = 1 - vectors @ vectors.T <= _SAME_PERSON * to_mirrored + 1e-5  # which is float32's noise
    return 1 / float(passes_for_same.mean())


def shrunk_mean(vectors: Vectors, people: float) -> Vectors:
    """The camera's mean embedding, as far as so many people can show it.

    The mean of a few people is partly their own looks, and subtracting those does harm. So it is shortened by the share
    of its squared length that chance accounts for, as in the James-Stein estimator.
    """
    mean = vectors.mean(axis=0)
    by_chance = float(vectors.var(axis=0).sum()) / max(people - 1, 1e-6)
    return mean * max(1 - by_chance / max(float(mean @ mean), 1e-12), 0)


def statistics_of(vectors: Vectors, people: float) -> CameraStatistics:
    """Of one camera's unadapted embeddings, which show about this many people."""
    # Around their own mean, strangers' scores lie about evenly on both sides of 0. The highest scores are those of one
    # person's crops, so the lowest ones are measured in their place.
    evenly = centred(vectors, vectors.mean(axis=0))
    closest_score = -float(np.quantile((evenly @ evenly.T)[np.triu_indices(len(vectors), 1)], CLOSEST_SHARE))
    mean = shrunk_mean(vectors, people)
    adapted = centred(vectors, mean)
    subspace = measure_subspace(adapted[_similar_groups(adapted)])
    subspace = structs.replace(subspace, usual=subspace.usual + _NOVELTY_ALLOWED * subspace.deviation)
    return CameraStatistics(len(vectors), mean.astype("<f4").tobytes(), closest_score, subspace)


def _similar_groups(vectors: Vectors) -> NDArray[np.intp]:
    """Rows in equal groups, as (group, row). Each is a vector and its nearest, so few people fall into two."""
    size, remaining, groups = len(vectors) // _GROUPS, np.arange(len(vectors)), []
    for _ in range(_GROUPS):
        nearest_first = remaining[np.argsort(-vectors[remaining] @ vectors[remaining[0]], kind="stable")]
        groups.append(np.random.default_rng(0).permutation(nearest_first[:size]))
        remaining = nearest_first[size:][::-1]
    return np.array(groups)


def rows_by_camera(samples: Sequence[Sample]) -> dict[tuple[Modality, int], list[int]]:
    """The samples' places, by modality and camera. A set that names no cameras has camera 0 in each modality."""
    names_cameras = len({sample.camera for sample in samples}) < len(samples)
    rows = defaultdict(list)
    for row, sample in enumerate(samples):
        rows[sample.modality, sample.camera if names_cameras else 0].append(row)
    return dict(sorted(rows.items()))


def evaluate_adapted(model: Embedder, protocols: Sequence[Protocol], rerank: bool = False) -> list[Scores]:
    """Each protocol's scores with no adaptation, and then with each camera adapted on its own test images.

    Args:
        model: A loaded run or bundle. An adaptation that it has is left out.
        protocols: Those of a data set, or some of them.
        rerank: Follow each set of scores with the same after k-reciprocal re-ranking.
    """
    require_matchable(protocols)
    samples = samples_of(protocols)
    means = np.empty((len(samples), model.dimension), np.float32)
    for (modality, _), rows in rows_by_camera(samples).items():
        try:
            camera = measure_camera(model.unadapted, [samples[row].path for row in rows], modality)
        except ReidError as error:
            raise ReidError(f"The camera of {samples[rows[0]].path} cannot be adapted to. {error}") from error
        means[rows] = np.frombuffer(camera.mean, "<f4")
    vectors = embed_samples(model.unadapted, samples)
    adapted = centred(vectors, means)
    renamed = [replace(protocol, name=f"{protocol.name}, adapted to each camera") for protocol in protocols]
    return [
        scores
        for named, embeddings in ((protocols, vectors), (renamed, adapted))
        for reranked in ((False, True) if rerank else (False,))
        for scores in score(named, embeddings, reranked)
    ]
