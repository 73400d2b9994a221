"""Other people's trackers as whole pipelines, from a video file to tracks, each put together as well as we can.

Frames are decoded ahead in a thread. Each network runs in whichever stock way is fastest on this machine, in int8 too.
Only the boxes that a tracker compares by their looks are embedded, and no time goes on the camera's motion.
"""

import multiprocessing
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import cv2
import numpy as np
import onnxruntime

from bench.peer_trackers import boxmot_tracker, roboflow_tracker
from bench.turns import Contender
from reid_fast import Detector
from reid_fast.onboard.detection.boxes import MIN_SCORE, Detections, suppress
from reid_fast.onboard.tracking.tracker import within_frame
from reid_fast.runtime.backends.cpu.openvino import import_openvino

CORES = len(os.sched_getaffinity(0))
TRIAL_ROUNDS = 15
MOTION_ALONE = "The same, with no model"
# Each tracker's default score, below which it pairs a box by its place alone.
BOXMOT_TRACKERS = {"BoT-SORT": ("botsort", 0.63), "OccluBoost": ("occluboost", 0.57)}


def on_onnx_runtime(path, in_parallel):
    """Here and below, a network is a function from a list of inputs to a list of outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1 if in_parallel else CORES, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    name, each = session.get_inputs()[0].name, ThreadPoolExecutor(CORES).map if in_parallel else map
    return lambda inputs: list(each(lambda array: session.run(None, {name: array})[0], inputs))


def on_openvino(path, in_parallel, **settings):
    openvino = import_openvino()
    settings |= {"PERFORMANCE_HINT": "THROUGHPUT" if in_parallel else "LATENCY", "ENABLE_CPU_PINNING": False}
    if in_parallel:
        settings["NUM_STREAMS"] = CORES
    requests = openvino.AsyncInferQueue(openvino.Core().compile_model(path, "CPU", settings))

    def keep(request, place):
        outputs, row = place
        outputs[row] = request.get_output_tensor().data.copy()

    def run(inputs):
        outputs = [None] * len(inputs)
        for row, array in enumerate(inputs):
            requests.start_async(array, (outputs, row), share_inputs=True)
        requests.wait_all()
        return outputs

    requests.set_callback(keep)
    return run


def quantised_by_nncf(path, calibration, folder):
    import nncf

    openvino, target = import_openvino(), folder / f"{path.stem}-int8.xml"
    if not target.exists():
        model = nncf.quantize(openvino.Core().read_model(path), nncf.Dataset(calibration), subset_size=len(calibration))
        openvino.save_model(model, target, compress_to_fp16=False)
    return target


def fastest_way(path, calibration, inputs_a_call, folder):
    """The name of the fastest way to run the file on so many inputs, and a function that opens it in that way."""
    int8, ways = quantised_by_nncf(path, calibration, folder), {}
    for in_parallel in (False, True) if inputs_a_call > 1 else (False,):
        cores = ", a core for each input" if in_parallel else ""
        ways[f"ONNX Runtime, fp32{cores}"] = partial(on_onnx_runtime, path, in_parallel)
        for precision, file in (("floats", path), ("int8", int8)):
            by_default = ways[f"OpenVINO, {precision}{cores}"] = partial(on_openvino, file, in_parallel)
            ways[f"OpenVINO, {precision} without bf16{cores}"] = partial(by_default, INFERENCE_PRECISION_HINT="f32")
    networks = {name: open_network() for name, open_network in ways.items()}
    seconds = {name: [] for name in networks}
    for _ in range(TRIAL_ROUNDS):
        for name, network in networks.items():
            start = time.perf_counter()
            network(calibration[:inputs_a_call])
            seconds[name].append(time.perf_counter() - start)
    best = min(seconds, key=lambda name: np.median(seconds[name]))
    return best, ways[best]


class _Model:
    """It is opened in the process that first runs it."""

    def __init__(self, *trial):
        self.way, self._open_network = fastest_way(*trial)

    @cached_property
    def _network(self):
        return self._open_network()


class Thermal:
    """The built-in detector. Only our code reads its maps, so the peers run it just as our Python interface does."""

    way = "as ours"

    @cached_property
    def _detector(self):
        return Detector(backend="cpu")

    def __call__(self, frame):
        return self._detector(frame, "bgr")


class Yolox(_Model):
    """YOLOX at 416 x 416, with its makers' preprocessing. Only the rows that show people are decoded."""

    SIDE, STRIDES = 416, (8, 16, 32)

    def __init__(self, path, frames, folder):
        super().__init__(path, list(map(self._input, frames)), 1, folder)
        cells = [(x, y, step) for step in self.STRIDES for y, x in np.ndindex(self.SIDE // step, self.SIDE // step)]
        self._cells = np.array(cells)

    def _input(self, frame):
        scale = self.SIDE / max(frame.shape[:2])
        resized = cv2.resize(frame, None, fx=scale, fy=scale)
        canvas = np.full((1, 3, self.SIDE, self.SIDE), 114, np.float32)
        canvas[0, :, : resized.shape[0], : resized.shape[1]] = resized.transpose(2, 0, 1)
        return canvas

    def __call__(self, frame):
        table = self._network([self._input(frame)])[0][0]
        scores = table[:, 4] * table[:, 5]
        rows, cells = table[scores >= MIN_SCORE], self._cells[scores >= MIN_SCORE]
        units = cells[:, 2:] * max(frame.shape[:2]) / self.SIDE
        centres, sizes = (rows[:, :2] + cells[:, :2]) * units, np.exp(rows[:, 2:4]) * units
        return suppress(Detections(np.hstack([centres - sizes / 2, centres + sizes / 2]), scores[scores >= MIN_SCORE]))


class Intel0288(_Model):
    """The smallest of Intel's retail models. `people` are BGR frames with their boxes, to calibrate int8 on."""

    DIMENSION, USUAL_BOXES = 256, 6

    def __init__(self, path, people, folder):
        crops = [crop for frame, boxes in people for crop in self._inputs(frame, boxes)]
        super().__init__(path, crops, self.USUAL_BOXES, folder)

    def _inputs(self, frame, boxes):
        corners = within_frame(boxes, frame.shape[:2])[1].astype(int)
        return [cv2.resize(frame[y1:y2, x1:x2], (128, 256))[None].astype(np.float32) for x1, y1, x2, y2 in corners]

    def __call__(self, frame, boxes):
        vectors = np.reshape(self._network(self._inputs(frame, boxes)), (-1, self.DIMENSION))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def frames_of(video):
    """In BGR, from OpenCV, as both libraries read them."""
    capture, ready = cv2.VideoCapture(str(video)), queue.Queue(4)

    def read():
        while (frame := capture.read()[1]) is not None:
            ready.put(frame)
        ready.put(None)

    threading.Thread(target=read, daemon=True).start()
    while (frame := ready.get()) is not None:
        yield frame


def with_boxmot(name, least_score, embed, rate):
    update = boxmot_tracker(name, {})

    def step(frame, boxes, scores):
        vectors = np.full((len(boxes), embed.DIMENSION), embed.DIMENSION**-0.5)
        vectors[scores >= least_score] = embed(frame, boxes[scores >= least_score])
        return update(frame, boxes, scores, vectors)

    return step


def with_roboflow(embed, rate):
    """It has no place for a re-identification model, so its tracks are embedded afterwards, as naming them needs."""
    update = roboflow_tracker(rate, {})

    def step(frame, boxes, scores):
        ids, boxes = update(boxes, scores)
        if embed:
            embed(frame, boxes)
        return ids, boxes

    return step


def _run_pipeline(new_step, detect, video, connection):
    step = new_step(cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FPS))
    for frame in frames_of(video):
        boxes, scores = detect(frame)
        rows, _ = within_frame(boxes, frame.shape[:2])
        connection.send(step(frame, boxes[rows], scores[rows]))
    connection.send(None)


def _start_pipeline(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "boxmot.trackers.factory", "trackers"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_pipeline, args=(*arguments, sender), daemon=True)
    process.start()
    return Contender(process.pid, iter(receiver.recv, None))


def pipelines(detect, embed, video):
    """By name, a function that starts each pipeline in a process, whose results are a frame's ids and boxes."""
    steps = {f"BoxMOT {name}": partial(with_boxmot, *how, embed) for name, how in BOXMOT_TRACKERS.items()}
    steps["roboflow BoT-SORT"] = partial(with_roboflow, embed)
    steps[MOTION_ALONE] = partial(with_roboflow, None)
    return {name: partial(_start_pipeline, new_step, detect, video) for name, new_step in steps.items()}
