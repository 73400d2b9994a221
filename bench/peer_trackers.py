"""Other people's trackers, on the same shots. Each is optional, and none is a dependency: BoxMOT is under the AGPL.

The clips' cameras are fixed, so the peers run without camera compensation, which could only add noise.
"""

from functools import partial
from importlib.util import find_spec

import cv2
import numpy as np
import onnxruntime
import torch

from reid_fast.onboard.tracking.tracker import within_frame


class IntelModel:
    """Intel's person-reidentification-retail models as ONNX: NHWC, BGR, 0 to 255."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(path, options)

    def embed(self, crops, modality):
        vectors, name = np.empty((len(crops), 256), np.float32), self._session.get_inputs()[0].name
        for row, crop in enumerate(crops):
            pixels = cv2.resize(crop, (128, 256))[None, :, :, ::-1].astype(np.float32)
            vectors[row] = self._session.run(None, {name: pixels})[0][0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def embed_boxes(self, frame, boxes, modality):
        corners = within_frame(boxes, frame.shape[:2])[1].astype(int)
        return self.embed([frame[y1:y2, x1:x2] for x1, y1, x2, y2 in corners], modality)


def boxmot_tracker(name, options):
    """A function from one frame, and its boxes, scores and vectors, to the ids and boxes of its tracks."""
    from boxmot.structures import Boxes, Detections
    from boxmot.trackers.factory import create_tracker
    from boxmot.trackers.specs import TrackerSpec

    tracker = create_tracker(TrackerSpec(name, options=tuple(sorted((options | {"use_cmc": False}).items()))))

    def update(frame, boxes, scores, vectors):
        # It refuses scores outside 0 to 1, which PETS09's public boxes have.
        boxes, scores, vectors = (torch.tensor(x).float() for x in (boxes, scores.clip(0, 1), vectors))
        classes = torch.zeros(len(scores), dtype=torch.int64)
        found = tracker.update(Detections(Boxes(boxes), scores, classes, "clip", embeddings=vectors), frame)
        return found.track_ids.numpy(), found.geometry.values.numpy()

    return update


def roboflow_tracker(rate, options):
    """A function from one frame's boxes and scores to the ids and boxes of its tracks. It takes no vectors."""
    import supervision
    import trackers

    tracker = trackers.BoTSORTTracker(frame_rate=rate, enable_cmc=False, **options)

    def update(boxes, scores):
        found = tracker.update(supervision.Detections(boxes, confidence=scores))
        confirmed = found.tracker_id >= 0
        return found.tracker_id[confirmed], found.xyxy[confirmed]

    return update


def boxmot(name, model, options, shots):
    update, blank = boxmot_tracker(name, options), np.zeros((*shots[0].size, 3), np.uint8)
    return [update(blank, shot.boxes, shot.scores, shot.vectors[model]) for shot in shots]


def roboflow(options, shots):
    update = roboflow_tracker((len(shots) - 1) / (shots[-1].time - shots[0].time), options)
    return [update(shot.boxes, shot.scores) for shot in shots]


def installed_peers(model):
    """Each peer's name, and its runs: first with its defaults, then with other score thresholds and lifetimes."""
    peers = {}
    if find_spec("boxmot"):
        lower = {"det_thresh": 0.4, "new_track_thresh": 0.55, "instant_confirm_thresh": 0.6}
        middle = {"det_thresh": 0.5, "new_track_thresh": 0.63, "instant_confirm_thresh": 0.65}
        brief = {"max_age": 30, "recovery_max_age": 25}
        grid = [{}, lower, middle, brief, lower | brief, middle | brief]
        peers["BoxMOT OccluBoost"] = [partial(boxmot, "occluboost", model, options) for options in grid]
        lower, brief = {"track_high_thresh": 0.45, "new_track_thresh": 0.55}, {"track_buffer": 10}
        grid = [{}, lower, brief, lower | brief]
        peers["BoxMOT BoT-SORT"] = [partial(boxmot, "botsort", model, options) for options in grid]
    if find_spec("trackers"):
        lower, patient = (
            {"track_activation_threshold": 0.55, "high_conf_det_threshold": 0.45},
            {"lost_track_buffer": 90},
        )
        peers["roboflow BoT-SORT"] = [partial(roboflow, options) for options in ({}, lower, patient, lower | patient)]
    return peers
