"""Boxes in, tracks with names out, a frame at a time."""

import dataclasses
import itertools
import time as clock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Boxes, Color, Modality, Size, Vectors
from reid_fast.data.frames import Frame, as_boxes, clip_boxes, scores_of
from reid_fast.embedder import Embedder
from reid_fast.onboard.blas import one_blas_thread
from reid_fast.onboard.gallery.gallery import Gallery
from reid_fast.onboard.stopwatch import Stopwatch
from reid_fast.onboard.tracking.appearance import drawn_figures
from reid_fast.onboard.tracking.association import Association
from reid_fast.onboard.tracking.camera_motion import Affine, CameraMotion
from reid_fast.onboard.tracking.colours import Descriptor, colour_signatures
from reid_fast.onboard.tracking.embedders import BoxEmbedder, CheckedEmbedder, embed_figures
from reid_fast.onboard.tracking.naming import Namer, Naming
from reid_fast.onboard.tracking.observations import Floats, Indices, UsualScore, observe, steadied
from reid_fast.onboard.tracking.results import Box, Sighting, Track, View
from reid_fast.onboard.tracking.settings import TrackerSettings

MAX_BOXES = 2000
_NO_GALLERY = Naming(None, None, None, None)
_HIDDEN = Naming(None, None, None, "hidden")  # a name would be drawn on whoever stands in front


class Tracker:
    """Follows people through one video, from one thread.

    Args:
        model: Embeds the boxes. It is one from `reid_fast.load`, or else any `BoxEmbedder`, which takes no gallery.
        gallery: The people to name, if any.
        min_score: Short for that field of `settings`: a box below it may continue a track, but starts none.
        memory: Likewise: the seconds after which someone out of sight is forgotten, and returns with a new id.
        settings: Everything that can be changed. The default is `TrackerSettings()`.

    Attributes:
        views: By its modality, the last frame and the vectors of the people in it.
    """

    def __init__(
        self,
        model: Embedder | BoxEmbedder,
        gallery: Gallery | None = None,
        min_score: float | None = None,
        memory: float | None = None,
        settings: TrackerSettings | None = None,
    ) -> None:
        self.model, self.gallery = model, gallery
        self.settings = settings or TrackerSettings()
        if min_score is not None:
            self.settings = dataclasses.replace(self.settings, min_score=min_score)
        if memory is not None:
            self.settings = dataclasses.replace(self.settings, memory=memory)
        # Association centres the embeddings on the video's own people, so only names and records take adapted ones.
        self._embedder = model.unadapted if isinstance(model, Embedder) else CheckedEmbedder(model)
        self.namer = None
        if gallery is not None:
            if not isinstance(model, Embedder):
                raise ReidError(
                    "A gallery is tied to a model from reid_fast.load(). Leave it out, or make a bundle of your model "
                    "with: reid-fast build MODEL.onnx"
                )
            self.namer = Namer(gallery, model)
        self._descriptors: dict[Modality, Descriptor] = {}
        self.reset()

    def reset(self) -> None:
        """Forget everyone, as before another video. Ids start from 1 again, and time may start anywhere."""
        self.stopwatch = Stopwatch()
        self.views: dict[Modality, View] = {}
        self.last_motion: Affine | None = None  # the camera's, up to the last frame
        self._camera = CameraMotion()
        self._association: Association | None = None
        self._usual_score = UsualScore(self.settings.min_score)
        self.time = -np.inf  # of the last frame
        self._size: Size | None = None
        self._modality: Modality | None = None
        if self.namer:
            self.namer.reset()

    @one_blas_thread()
    def update(
        self,
        frame: Any,
        boxes: Any,
        modality: Modality | None = None,
        time: float | None = None,
        scores: ArrayLike | None = None,
        color: Color = "rgb",
        camera_motion: ArrayLike | None = None,
    ) -> list[Track]:
        """The tracks in this frame, in the order of their boxes. Call it for frames without boxes too.

        Args:
            frame: As for `embed_boxes`.
            boxes: As for `embed_boxes`. None means that the detector did not run on this frame: the tracks are then
                carried on by their motion, and marked as predicted.
            modality: As for `embed_boxes`.
            time: In seconds. The default is the clock, which suits a live camera but not a recording.
            scores: The detector's, one for each box. The default is those that `boxes` carries, if any.
            color: As for `embed_boxes`.
            camera_motion: A 2x3 map from the last frame's pixels to this one's, in place of the estimate.
        """
        self.stopwatch.restart()
        frame, modality, color = self._embedder.checked_frame(frame, modality, color)
        if isinstance(self.model, Embedder):
            self.model.modality_of([], modality)  # refuses one that an adapted model lacks
        time = _checked_time(time, self.time)
        given = _checked_boxes(boxes)
        confidences = None if boxes is None else _checked_scores(scores_of(boxes) if scores is None else scores, given)
        given_motion = _checked_motion(camera_motion)

        size = (frame.shape[0], frame.shape[1])
        rows, clipped = within_frame(given, size)
        association = self._association_for(frame, modality)
        self.stopwatch.lap("embedding")
        self.last_motion = self._camera_motion(frame, size, clipped, given_motion)
        self.stopwatch.lap("camera motion")
        association.advance(time, self.last_motion)
        self.time, self._size = time, size

        vectors: dict[int, Vectors] = {}

        def embed(wanted: Indices) -> Vectors:
            self.stopwatch.lap("association")
            embeddings = self._embedder.embed_boxes(frame, clipped[wanted], modality, color)
            vectors.update(zip(wanted.tolist(), self._adapted(embeddings, modality), strict=True))
            self.stopwatch.lap("embedding")
            return self._descriptors[modality](embeddings, colour_signatures(frame, clipped[wanted], color))

        self.views = {modality: View(frame, color, {})}
        if boxes is None:
            tracks = self._predicted_tracks(association, size, modality)
        else:
            box_scores = np.full(len(rows), np.inf) if confidences is None else confidences[rows]
            observations = observe(
                clipped, box_scores, self.settings.min_score, size, self._usual_score.update(box_scores)
            )
            links = association.match(observations, embed)
            self.stopwatch.lap("association")
            ids, shown = links.ids.tolist(), rows[links.rows]
            found = map(
                Sighting,
                ids,
                _as_tuples(clipped[links.rows]),
                [vectors[row] for row in links.rows.tolist()],
                observations.occlusion[links.rows].tolist(),
                links.continuous.tolist(),
                observations.clear[links.rows].tolist(),
            )
            sightings = dict(zip(ids, found, strict=True))
            self.views = {modality: View(frame, color, sightings, links.merged)}
            namings = self._name(list(sightings.values()), modality)
            shown_scores = [None] * len(ids) if confidences is None else confidences[shown].tolist()
            steady = steadied(given[shown], links.estimates, observations, links.rows)
            fields = zip(ids, shown.tolist(), _as_tuples(steady), namings, shown_scores, strict=True)
            tracks = list(itertools.starmap(_track, fields))
        self.stopwatch.lap("naming")
        if self.settings.report_hidden:
            tracks += self._hidden_tracks(association, size)
            self.stopwatch.lap("association")
        self.stopwatch.end_frame()
        return tracks

    def _adapted(self, embeddings: Vectors, modality: Modality) -> Vectors:
        return self.model.apply_adaptation(embeddings, modality) if isinstance(self.model, Embedder) else embeddings

    def _association_for(self, frame: Frame, modality: Modality) -> Association:
        if modality not in self._descriptors:
            embeddings = embed_figures(self._embedder, frame, modality)
            self._descriptors[modality] = Descriptor(drawn_figures(modality), embeddings)
        figures = self._descriptors[modality].figures
        if self._association is None:
            self._association = Association(self.settings, figures)
        elif modality != self._modality:  # how people look in one modality says little about the other
            self._association.forget_appearance(figures)
            self._camera = CameraMotion()
        self._modality = modality
        return self._association

    def _camera_motion(self, frame: Any, size: Size, boxes: Boxes, given: Affine | None) -> Affine | None:
        if given is not None:
            self._camera = CameraMotion()  # its next estimate would span this frame's motion too
            return given
        can_estimate = self.settings.compensate_camera and isinstance(frame, np.ndarray)
        estimate = self._camera.update(frame, boxes) if can_estimate else None
        if self._size not in (None, size):  # taken as the same view at another resolution
            assert self._size is not None
            return np.array([[size[1] / self._size[1], 0, 0], [0, size[0] / self._size[0], 0]])
        return estimate

    def _predicted_tracks(self, association: Association, size: Size, modality: Modality) -> list[Track]:
        all_ids, boxes = association.predictions()
        rows, clipped = within_frame(boxes, size)
        ids = all_ids[rows].tolist()
        self.stopwatch.lap("association")
        sightings = [Sighting(track, box, None, 0.0, True) for track, box in zip(ids, _as_tuples(clipped), strict=True)]
        fields = zip(ids, _as_tuples(boxes[rows]), self._name(sightings, modality), strict=True)
        return [_track(track, None, box, naming) for track, box, naming in fields]

    def _hidden_tracks(self, association: Association, size: Size) -> list[Track]:
        ids, boxes = association.hidden()
        rows, _ = within_frame(boxes, size)
        naming = _HIDDEN if self.namer else _NO_GALLERY
        fields = zip(ids[rows].tolist(), _as_tuples(boxes[rows]), strict=True)
        return [_track(track, None, box, naming) for track, box in fields]

    def _name(self, sightings: list[Sighting], modality: Modality) -> list[Naming]:
        return self.namer.update(sightings, modality, self.time) if self.namer else [_NO_GALLERY] * len(sightings)


def within_frame(boxes: Boxes, size: Size) -> tuple[Indices, Boxes]:
    """The rows of the boxes that touch the frame, and the whole pixels that those cover."""
    rects, inside = clip_boxes(boxes, *size)
    corners = rects.astype(np.float64)
    corners[:, 2:] += corners[:, :2]
    return np.flatnonzero(inside), corners


def _track(track: int, row: int | None, box: Box, naming: Naming, confidence: float | None = None) -> Track:
    return Track(track, row, box, confidence=confidence, predicted=row is None, **naming._asdict())


def _as_tuples(boxes: Boxes) -> list[Box]:
    return [(x1, y1, x2, y2) for x1, y1, x2, y2 in boxes.tolist()]


def _checked_time(time: float | None, previous: float) -> float:
    seconds = clock.monotonic() if time is None else _as_floats(time, "time")
    if np.ndim(seconds) or not np.isfinite(seconds) or seconds < previous:
        raise ReidError(f"The time went from {previous} to {time}. Pass rising seconds, and call reset() per video.")
    return float(seconds)


def _checked_boxes(boxes: Any) -> Boxes:
    corners = as_boxes([] if boxes is None else boxes)
    if len(corners) > MAX_BOXES:
        raise ReidError(f"A frame has {len(corners):,} boxes, and the limit is {MAX_BOXES:,}. Drop the weakest.")
    return corners


def _checked_scores(scores: ArrayLike | None, boxes: Boxes) -> Floats | None:
    if scores is None:
        return None
    values = _as_floats(scores, "scores")
    if values.shape != (len(boxes),):
        raise ReidError(f"{len(boxes)} boxes came with scores of shape {values.shape}. Give one score for each.")
    return values


def _checked_motion(camera_motion: ArrayLike | None) -> Affine | None:
    if camera_motion is None:
        return None
    affine = _as_floats(camera_motion, "camera_motion")
    if affine.shape != (2, 3) or not np.isfinite(affine).all():
        raise ReidError("camera_motion is not a finite 2x3 matrix. Pass one, or None.")
    return affine


def _as_floats(values: Any, name: str) -> Floats:
    try:
        return np.array(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    except (TypeError, ValueError) as error:
        raise ReidError(f"{name} cannot be read as numbers ({error}). Pass numbers.") from error
