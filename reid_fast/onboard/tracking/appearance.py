"""What each track looks like, on a scale that is the same for every model and scene.

Raw similarities mean little: one model gives two strangers 0.2 and another 0.8, and people in one scene share its
light and background. So the video supplies the scale, in two steps.

- Whitening shrinks the directions in which one person's own embeddings vary, such as pose and background.
- Centring subtracts the mean of the people seen, after which two strangers have a cosine near 0.
"""

import cv2
import numpy as np
from scipy.linalg import cholesky, solve_triangular

from reid_fast.core.types import Modality, Pixels, Vectors
from reid_fast.onboard.tracking.colours import SIGNATURE_LENGTH
from reid_fast.onboard.tracking.observations import Floats, Indices, Mask, Observations

_MAX_DIMENSION = 256 + SIGNATURE_LENGTH  # longer vectors are projected to this, which bounds the cost of whitening
_SHRINKAGE_SAMPLES = 200  # with fewer samples than this, whitening is much weakened
_REFIT_GROWTH, _LEAST_REFIT, _MOST_REFIT = 0.3, 10, 2000  # new samples between fits: a share of all, within limits
_BATCH = 200  # samples that are added to the scatter at once, which is much cheaper than a frame's at a time
_MAX_SAMPLES = 20_000  # older ones fade, so that the whitening follows a changing scene

_FIGURES = 16
_FIGURES_WEIGHT = 1.0  # in the centre, as a number of people

# A track has two templates, each a running mean of its embeddings.
_RECENT_SPAN, _LASTING_SPAN = 0.1, 10.0  # seconds
_RECENT_SHARE = 0.4
_LONGEST_STEP = 0.3  # seconds: one picture counts for no more, however rare pictures are
_MAX_MERGED_WEIGHT = 30

# The usual similarity of a clear box to its own track is learnt from the tracks.
_FIRST_SIMILARITY = 0.7
_SPREAD = 0.22  # where that similarity's standard deviation is larger, all evidence is scaled down
_FIRST_SIMILARITY_SAMPLES, _SIMILARITY_SAMPLES = 1, 300

_OCCLUSION_LOSS = 0.7  # the share of that similarity which a wholly covered box loses
_OCCLUDED_FLOOR = 6.0  # times the logarithm of the share covered: the most that a covered box speaks against anyone
_SLOPE = 43.0  # of the evidence in the similarity, for each unit of the expected similarity
_NEUTRAL = 0.4  # the share of the expected similarity that is evidence neither way

# A clear picture contradicts a well-known track if it is less similar than the same person's could be.
_CONTRADICTION_SLOPE = 40.0
_LEAST_SHARE = 0.4  # of the expected similarity
_TOLERANCE, _TOLERANCE_AFTER_GAP = 0.3, 0.4  # a fall from 1 that is always allowed, and what a gap of seconds adds
_USUAL_FALLS = 2.0  # and this many times the usual fall
_HALF_KNOWN = 2.0  # the weight at which a track is half known


def drawn_figures(modality: Modality) -> list[Pixels]:
    """Crops of made-up people. Their mean embedding stands in for the centre while few real people have been seen."""
    rng, figures = np.random.default_rng(0), []
    for _ in range(_FIGURES):
        background, head, shirt, trousers = rng.uniform(20, 235, (4, 1)) + rng.normal(0, 30, (4, 3))
        figure = np.full((32, 16, 3), background)
        figure[1:5, 6:10] = head
        figure[5:17, 3:13] = shirt
        figure[17:31, 4:7] = figure[17:31, 9:12] = trousers
        pixels = cv2.resize((figure + rng.normal(0, 10, (32, 16, 1))).clip(0, 255).astype(np.uint8), (64, 128))
        figures.append(pixels if modality == "visible" else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    return figures


class Whitening:
    """Within-class covariance normalisation, learnt as the video goes.

    Args:
        dimension: Of the model's embeddings.
    """

    def __init__(self, dimension: int) -> None:
        self.dimension = min(dimension, _MAX_DIMENSION)
        self._identity = np.eye(self.dimension, dtype=np.float32)
        self._projection = None
        if dimension > self.dimension:
            self._projection = np.random.default_rng(0).standard_normal((dimension, self.dimension), np.float32)
        self._matrix = self._inverse = self._identity
        self._scatter = np.zeros_like(self._identity)  # up to the last fit, before whitening
        self._new_scatter = np.zeros_like(self._identity)  # since then, whitened
        self._samples = self._new_samples = 0
        self._batch: list[Vectors] = []  # new samples that are in neither

    def __call__(self, embeddings: Vectors) -> Vectors:
        return (embeddings if self._projection is None else embeddings @ self._projection) @ self._matrix

    def learn(self, deviations: Vectors) -> Vectors | None:
        """Take in whitened differences between pictures and their own track's mean.

        Returns:
            If the whitening has changed, the matrix that brings earlier whitened vectors up to date.
        """
        self._batch.extend(deviations)
        self._new_samples += len(deviations)
        refit_is_due = self._new_samples > min(max(_REFIT_GROWTH * self._samples, _LEAST_REFIT), _MOST_REFIT)
        if refit_is_due or len(self._batch) >= _BATCH:
            batch, self._batch = np.array(self._batch), []
            self._new_scatter += np.ascontiguousarray(batch.T) @ batch
        if not refit_is_due:
            return None
        earlier_inverse = self._inverse
        self._scatter += earlier_inverse.T @ self._new_scatter @ earlier_inverse
        self._samples += self._new_samples
        self._new_scatter[:], self._new_samples = 0, 0
        if self._samples > _MAX_SAMPLES:
            self._scatter *= _MAX_SAMPLES / self._samples
            self._samples = _MAX_SAMPLES

        mean_variance = float(np.trace(self._scatter)) / self.dimension + 1e-9
        shrinkage = 1 + _SHRINKAGE_SAMPLES / self._samples
        self._inverse = cholesky(self._scatter / (mean_variance * shrinkage) + self._identity)
        self._matrix = solve_triangular(self._inverse, self._identity)
        return earlier_inverse @ self._matrix


class Appearance:
    """The templates of N tracks, which are addressed by their index. Vectors given to it come from `whiten`.

    Args:
        figures: The descriptors of `drawn_figures`.
        tracks: How many tracks there already are. Nothing is known of their looks.
    """

    def __init__(self, figures: Vectors, tracks: int = 0) -> None:
        self.whiten = Whitening(figures.shape[1])
        self._figures_mean = self._centre = self.whiten(figures).mean(axis=0)
        self._recent = np.zeros((tracks, self.whiten.dimension), np.float32)
        self._lasting = self._recent.copy()
        self.weights = np.zeros(tracks)  # the summed quality of each track's pictures
        self._usual_similarity, self._similarity_samples = _FIRST_SIMILARITY, _FIRST_SIMILARITY_SAMPLES
        self._similarity_moments = np.array([_FIRST_SIMILARITY, _FIRST_SIMILARITY**2])
        self._precision = 1.0

    def add(self, vectors: Vectors, qualities: Floats) -> None:
        """Start a track with each picture."""
        self._recent = np.concatenate([self._recent, vectors])
        self._lasting = np.concatenate([self._lasting, vectors])
        self.weights = np.concatenate([self.weights, qualities])

    def keep(self, kept: Mask) -> None:
        self._recent, self._lasting, self.weights = self._recent[kept], self._lasting[kept], self.weights[kept]

    def centre_on(self, people: Mask) -> None:
        """Compare from the mean of these tracks, in which each counts once however long it was seen."""
        counted = (people & (self.weights > 0)).astype(np.float32)
        total = counted @ self._lasting + _FIGURES_WEIGHT * self._figures_mean
        self._centre = total / (counted.sum() + _FIGURES_WEIGHT)

    def similarities(self, tracks: Indices, vectors: Vectors) -> Vectors:
        """(tracks, vectors) cosines."""
        return self._cosines(
            _RECENT_SHARE * self._recent[tracks] + (1 - _RECENT_SHARE) * self._lasting[tracks], vectors
        )

    def track_similarities(self, tracks: Indices, others: Indices) -> Vectors:
        """(tracks, others) cosines of the lasting templates."""
        return self._cosines(self._lasting[tracks], self._lasting[others])

    def evidence(self, tracks: Indices, similarities: Vectors, observations: Observations, gaps: Floats) -> Floats:
        """(tracks, boxes) log-likelihood ratios: that the box shows the track's person, against someone else.

        Two normal distributions of equal spread give a ratio that is linear in the similarity, and whose slope is
        the distance between their means. So appearance counts for little where boxes do not resemble their own tracks.
        `gaps` are the seconds since each track was seen.
        """
        expected = self._usual_similarity * (1 - _OCCLUSION_LOSS * observations.occlusion)
        has_template = self.weights[tracks, None] > 0
        ratios = _SLOPE * self._precision * expected * (similarities - _NEUTRAL * expected) * has_template
        least = np.maximum(self.least_similarity(gaps)[:, None], _LEAST_SHARE * expected)
        clarity = (1 - observations.crowding) ** 2 * observations.quality
        floor = _OCCLUDED_FLOOR * np.log(observations.occlusion + 1e-30)  # its crop may show only the person in front
        return np.maximum(ratios + clarity * self.contradiction(tracks, similarities, least), floor)

    def least_similarity(self, gaps: Floats) -> Floats:
        """How unlike their track someone can look after these seconds: little, where people's looks are steady."""
        return 1 - _USUAL_FALLS * (1 - self._usual_similarity) - _TOLERANCE + _TOLERANCE_AFTER_GAP * np.expm1(-gaps)

    def contradiction(self, tracks: Indices, similarities: Vectors, least: Floats) -> Floats:
        """The evidence, 0 or negative, from these tracks' `similarities` to clear pictures being under `least`."""
        weights = self.weights[tracks, None]
        trust = self._precision * min(self._usual_similarity / _FIRST_SIMILARITY, 1) ** 2
        return _CONTRADICTION_SLOPE * trust * weights / (weights + _HALF_KNOWN) * np.minimum(similarities - least, 0)

    def update(self, tracks: Indices, vectors: Vectors, qualities: Floats, seconds: Floats) -> None:
        """Take in one picture for each of these tracks, `seconds` after its last."""
        self.weights[tracks] += qualities
        step, plain_mean = np.minimum(seconds, _LONGEST_STEP), qualities / self.weights[tracks]
        for templates, span in ((self._recent, _RECENT_SPAN), (self._lasting, _LASTING_SPAN)):
            rate = np.maximum(plain_mean, qualities * -np.expm1(-step / span)).astype(np.float32)
            templates[tracks] += rate[:, None] * (vectors - templates[tracks])

    def deviations(self, tracks: Indices, vectors: Vectors) -> Vectors:
        return vectors - self._lasting[tracks]

    def learn_similarity(self, similarities: Vectors) -> None:
        """Take in the similarities of clear pictures to their own tracks."""
        if len(similarities):
            self._similarity_samples = min(self._similarity_samples + len(similarities), _SIMILARITY_SAMPLES)
            rate = min(len(similarities) / self._similarity_samples, 1)
            moments = np.array([similarities.sum(), similarities @ similarities]) / len(similarities)
            self._similarity_moments += rate * (moments - self._similarity_moments)
            mean, mean_square = self._similarity_moments
            self._usual_similarity = max(mean, 0)
            self._precision = _SPREAD**2 / max(mean_square - mean**2, _SPREAD**2)

    def learn_variation(self, deviations: Vectors) -> None:
        """Take in clear pictures' `deviations`. The whitening may change, which outdates the caller's vectors."""
        change = self.whiten.learn(deviations)
        if change is not None:
            self._recent, self._lasting = self._recent @ change, self._lasting @ change
            self._figures_mean, self._centre = self._figures_mean @ change, self._centre @ change

    def merge(self, track: int, earlier: int) -> None:
        """Add to `track` what is known from an `earlier` track of the same person."""
        weight = min(self.weights[earlier], _MAX_MERGED_WEIGHT)
        self.weights[track] += weight
        self._lasting[track] += weight / self.weights[track] * (self._lasting[earlier] - self._lasting[track])

    def _cosines(self, first: Vectors, second: Vectors) -> Vectors:
        first, second = first - self._centre, second - self._centre
        return first @ second.T / (_lengths(first)[:, None] * _lengths(second) + 1e-12)


def _lengths(vectors: Vectors) -> Vectors:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
