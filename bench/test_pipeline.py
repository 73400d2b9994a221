"""`reid-fast track` from video in to names out: against other people's pipelines, with `--every`, and on live sources.

pytest bench/test_pipeline.py --benchmark --clips DIR

The peers need `boxmot`, `trackers`, `nncf` and `trackeval`. Enlarged clips and quantised models are kept in pytest's
cache. The code was tuned on MOT16-09 and on a thermal clip that is not used here.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import reid_fast
from bench import mot

pytest.importorskip("av")
from bench.footage import LiveCamera, enlarged

YOLOX, INTEL = "yolox_nano_416x416.onnx", "intel-0288.onnx"
FRAMES, ROUNDS, LIVE_SECONDS, SETTLING_SECONDS = 200, 3, 16, 2
OURS = "**`reid-fast track`**"
CASES = {  # the clip, and the height to which it is enlarged
    "MOT16-09-1080p": ("mot16_09", 1080),
    "MOT16-09-4K": ("mot16_09", 2160),
    "PETS09-1080p": ("pets09", 1080),
    "PETS09-4K": ("pets09", 2160),
    "M3SVD-thermal": ("m3svd_steps", None),
}


class Clip(NamedTuple):
    video: Path
    modality: str
    truth_of: object  # from a frame's number to its `mot.Truth`


@pytest.fixture
def cache(request, monkeypatch):
    """It holds the results of the runtimes' contests too, which a user's machine also has after its first video."""
    folder = request.config.cache.mkdir("pipeline")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setenv("NNCF_CI", "1")  # or NNCF reports its use
    return folder


@pytest.fixture
def open_clip(clips, cache):
    def open_case(case):
        name, height = CASES[case]
        folder = clips / "video" / name
        if height is None:
            return Clip(folder / "infrared.mp4", "infrared", mot.read_truth(folder / "boxes.txt"))
        scale = height / len(next(reid_fast.read_video(folder / "video.mp4")).pixels)
        video = enlarged(folder / "video.mp4", height, FRAMES, cache)
        return Clip(video, "visible", mot.read_truth(folder / "gt.txt", scale))

    return open_case


@pytest.fixture
def options_for(clips, tmp_path):
    """`track`'s options for a clip, with a gallery of the people in its first frame."""

    def options(clip):
        with reid_fast.load("starter") as model, reid_fast.Gallery(tmp_path / "team.db", model) as gallery:
            vectors = model.embed_boxes(next(reid_fast.read_video(clip.video)), clip.truth_of(1).boxes, clip.modality)
            for person, vector in enumerate(vectors[vectors.any(axis=1)]):
                gallery.add(str(person), vector, clip.modality)
        detector = ["--detector", clips / YOLOX] if clip.modality == "visible" else []
        # MOTChallenge's ground truth gives a new id to whoever returns.
        return ["--modality", clip.modality, *detector, "--gallery", tmp_path / "team.db", "--memory", 5]

    return options


def track(*arguments):
    """The command's lines, as they are printed."""
    command = [sys.executable, "-m", "reid_fast", "track", "starter", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        yield from process.stdout
        assert process.wait() == 0, process.stderr.read().decode()


def clocked(results):
    """When each result came, and the results."""
    return zip(*((time.perf_counter(), result) for result in results), strict=True)


def ids_and_boxes(line):
    tracks = json.loads(line)["tracks"]
    return np.array([each["id"] for each in tracks]), np.reshape([each["box"] for each in tracks], (-1, 4))


def race(contenders, clip, timer):
    """For each contender, its frames a second in each round and its HOTA. It is timed from its first frame on."""
    seconds_a_frame, hota = {name: [] for name in contenders}, {}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            times, tracks = clocked(run())
            seconds_a_frame[name].append((times[-1] - times[0]) / (len(times) - 1))
            tracks = [ids_and_boxes(each) if isinstance(each, bytes) else each for each in tracks]
            labelled = [number for number in range(1, len(tracks) + 1) if len(clip.truth_of(number).ids)]
            hota[name] = mot.score_against(list(map(clip.truth_of, labelled)), [tracks[k - 1] for k in labelled])[0]
    for name, seconds in seconds_a_frame.items():
        timer.add(name, seconds)
    return {name: 1 / np.array(seconds) for name, seconds in seconds_a_frame.items()}, hota


def spread(values, digits):
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


@pytest.mark.parametrize("case", CASES)
def test_against_the_peers(case, clips, cache, open_clip, options_for, timer, record):
    for package in ("boxmot", "trackers", "nncf", "trackeval"):
        pytest.importorskip(package)
    from bench import peer_pipelines as peers

    clip, examples = open_clip(case), open_clip("MOT16-09-1080p")
    frames = {number: frame for number, frame in enumerate(peers.frames_of(examples.video), 1) if number % 10 == 1}
    people = [(frame, examples.truth_of(number).boxes) for number, frame in frames.items()]
    embed = peers.Intel0288(clips / INTEL, people, cache)
    if clip.modality == "visible":
        detect = peers.Yolox(clips / YOLOX, frames.values(), cache)
    else:  # only our code reads this detector's maps, so the peers run it as we do
        detect = partial(reid_fast.Detector(backend="cpu"), color="bgr")
    with_a_model = peers.pipelines(detect, embed)
    without = {f"{name}, no re-identification": run for name, run in peers.pipelines(detect, None).items()}
    contenders = {OURS: partial(track, clip.video, *options_for(clip))}
    contenders |= {name: partial(run, clip.video) for name, run in (with_a_model | without).items()}
    list(contenders[OURS]())  # holds the runtimes' contests

    rates, hota = race(contenders, clip, timer)
    for name in contenders:
        row = {"Clip and pipeline": f"{case}: {name}", "Frames a second": spread(rates[name], 1)}
        ratio = "" if name == OURS else spread(rates[OURS] / rates[name], 2)
        record("The whole pipeline", row | {"HOTA": f"{hota[name]:.1f}", "Ours over it": ratio})
    runtimes = {"Detector": getattr(detect, "runtime", "as ours"), "Intel 0288": embed.runtime}
    record("The peers' runtimes", {"Clip": case} | runtimes)


@pytest.mark.parametrize("case", ["MOT16-09-1080p", "MOT16-09-4K"])
def test_every(case, open_clip, options_for, timer, record):
    pytest.importorskip("trackeval")
    clip = open_clip(case)
    options = options_for(clip)
    contenders = {f"`--every {every}`": partial(track, clip.video, *options, "--every", every) for every in (1, 3, 7)}
    for run in list(contenders.values())[:2]:  # skipping frames gives the detector other threads, and its own contest
        list(run())
    rates, hota = race(contenders, clip, timer)
    cells = {name: f"{np.median(rates[name]):.1f} / {hota[name]:.1f}" for name in contenders}
    record("Skipping frames", {"Clip": case} | cells)


@pytest.mark.parametrize("case", ["MOT16-09-1080p", "M3SVD-thermal"])
def test_the_first_frame(case, open_clip, options_for, timer, record):
    clip = open_clip(case)
    options, seconds = options_for(clip), []
    list(track(clip.video, *options))
    for _ in range(5):
        start = time.perf_counter()
        times, _ = clocked(track(clip.video, *options, "--end", 0.2))
        seconds.append(times[0] - start)
    record("The first frame", {"Clip": case, "ms from the command": timer.add("track", seconds)})


LIVE = {  # each camera's clip and height, and whether the first is a visible one
    "One camera, 1080p": ([("mot16_09/video.mp4", 1080)], True),
    "One camera, thermal": ([("m3svd_steps/infrared.mp4", 480)], False),
    "Two cameras": ([("m3svd_steps/visible.mp4", 480), ("m3svd_steps/infrared.mp4", 480)], True),
}


@pytest.mark.parametrize("case", LIVE)
def test_the_delay_of_live_frames(case, clips, cache, timer, record):
    """From a frame's being sent to the first line that reports it. Decoding is part of that."""
    sources, is_visible = LIVE[case]
    count = (LIVE_SECONDS + 1) * LiveCamera.RATE
    cameras = [LiveCamera(clips / "video" / name, height, count) for name, height in sources]
    options = ["--modality", "visible", "--detector", clips / YOLOX] if is_visible else ["--modality", "infrared"]

    def watch(seconds):
        with ExitStack() as stack:
            first, *second = (stack.enter_context(camera.serving()) for camera in cameras)
            return clocked(track(first, *options, *(["--infrared", *second] if second else []), "--end", seconds))

    watch(LIVE_SECONDS / 2)  # holds the runtimes' contests
    times, lines = watch(LIVE_SECONDS)
    delays, settled = [], SETTLING_SECONDS * LiveCamera.RATE
    for camera, field in zip(cameras, ("frame", "infrared_frame"), strict=False):
        first_reported = {}
        for printed, line in zip(times, lines, strict=True):
            first_reported.setdefault(json.loads(line)[field] or 0, printed)
        delays += [printed - camera.sent[number - 1] for number, printed in first_reported.items() if number > settled]
    assert min(delays) > 0
    timer.add("delay", delays)
    p50, p99 = 1e3 * np.percentile(delays, [50, 99])
    share = len(delays) / len(cameras) / (LIVE_SECONDS * LiveCamera.RATE - settled)
    row = {"Source": case, "p50, ms": f"{p50:.0f}", "p99, ms": f"{p99:.0f}", "Frames tracked": f"{share:.0%}"}
    record("Live delay", row)
