"""`reid-fast track` from video in to names out: against other people's pipelines, with `--every`, and on live sources.

pytest bench/test_pipeline.py --benchmark --clips DIR

The peers need `boxmot`, `trackers`, `nncf` and `trackeval`. Enlarged clips and quantised models are kept in pytest's
cache. The code was tuned on MOT16-09 and on a thermal clip that is not used here.
"""

import itertools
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
from bench.inputs import YOLOX
from bench.turns import Contender, take_turns
from reid_fast.core.geometry import ious

pytest.importorskip("av")
from bench.footage import LiveCamera, enlarged

INTEL = "intel-0288.onnx"
FRAMES = 200  # of each enlarged clip
CONTEST_FRAMES = 40
LIVE_SECONDS, SETTLING_SECONDS = 16, 2
UNLABELLED = 0.3  # a box that overlaps no label by this much shows someone who has none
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
    truths: list  # a `mot.Truth` for each frame
    labels_everyone: bool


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
            video, truth_of = folder / "infrared.mp4", mot.read_truth(folder / "boxes.txt")
            return Clip(video, "infrared", [truth_of(frame.number) for frame in reid_fast.read_video(video)], False)
        scale = height / len(next(reid_fast.read_video(folder / "video.mp4")).pixels)
        video, truth_of = (
            enlarged(folder / "video.mp4", height, FRAMES, cache),
            mot.read_truth(folder / "gt.txt", scale),
        )
        return Clip(video, "visible", list(map(truth_of, range(1, FRAMES + 1))), True)

    return open_case


@pytest.fixture
def options_for(clips, tmp_path):
    """`track`'s options for a clip, with a gallery of the people in its first frame."""

    def options(clip):
        with reid_fast.load("starter") as model, reid_fast.Gallery(tmp_path / "team.db", model) as gallery:
            vectors = model.embed_boxes(next(reid_fast.read_video(clip.video)), clip.truths[0].boxes, clip.modality)
            for person, vector in enumerate(vectors[vectors.any(axis=1)]):
                gallery.add(str(person), vector, clip.modality)
        detector = ["--detector", clips / YOLOX] if clip.modality == "visible" else []
        # MOTChallenge's ground truth gives a new id to whoever returns.
        return ["--modality", clip.modality, *detector, "--gallery", tmp_path / "team.db", "--memory", 5]

    return options


def track(*arguments):
    """Starts the command. Its results are its lines."""
    command = [sys.executable, "-m", "reid_fast", "track", "starter", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def lines():
        with process:
            yield from process.stdout
            assert process.wait() == 0, process.stderr.read().decode()

    return Contender(process.pid, lines())


def clocked(contender):
    """When each result came, and the results."""
    return zip(*((time.perf_counter(), result) for result in contender.results), strict=True)


def ids_and_boxes(line):
    tracks = json.loads(line)["tracks"]
    return np.array([each["id"] for each in tracks]), np.reshape([each["box"] for each in tracks], (-1, 4))


def hota(clip, results):
    tracks = [ids_and_boxes(result) if isinstance(result, bytes) else result for result in results]
    if not clip.labels_everyone:
        for index, (truth, (ids, boxes)) in enumerate(zip(clip.truths, tracks, strict=True)):
            is_labelled = ious(truth.boxes, boxes).max(axis=0, initial=0) >= UNLABELLED
            tracks[index] = ids[is_labelled], boxes[is_labelled]
    return mot.score_against(clip.truths, tracks)[0]


def race(starters, clip, timer):
    """For each contender, its frames a second and its HOTA."""
    outcomes = take_turns(starters, len(clip.truths))
    for name, outcome in outcomes.items():
        timer.add(name, [seconds / frames for frames, seconds in outcome.turns])
    return {name: (outcome.frames_a_second, hota(clip, outcome.results)) for name, outcome in outcomes.items()}


def cells(results):
    return {name: f"{rate:.1f} / {score:.1f}" for name, (rate, score) in results.items()}


@pytest.fixture(scope="session")
def peers_models():
    """By modality, their detector and their re-identification model, once those have been set up."""
    return {}


@pytest.mark.parametrize("case", CASES)
def test_against_the_peers(case, clips, cache, open_clip, options_for, peers_models, timer, record):
    for package in ("boxmot", "trackers", "nncf", "trackeval"):
        pytest.importorskip(package)
    from bench import peer_pipelines as peers

    if not peers_models:
        examples = open_clip("MOT16-09-1080p")
        every_frame = zip(peers.frames_of(examples.video), examples.truths, strict=True)
        people = [(frame, truth.boxes) for frame, truth in itertools.islice(every_frame, 0, None, 10)]
        embed = peers.Intel0288(clips / INTEL, people, cache)
        detect = peers.Yolox(clips / YOLOX, [frame for frame, _ in people], cache)
        peers_models |= {"visible": (detect, embed), "infrared": (peers.Thermal(), embed)}
        record("The peers' runtimes", {"YOLOX-nano": detect.way, "Intel 0288": embed.way})
    clip = open_clip(case)
    ours = partial(track, clip.video, *options_for(clip))
    hold_contests(ours, clip)
    results = race({OURS: ours} | peers.pipelines(*peers_models[clip.modality], clip.video), clip, timer)
    fastest_peer = max(rate for name, (rate, _) in results.items() if name not in (OURS, peers.MOTION_ALONE))
    speed_up = {"Speed-up": f"{results[OURS][0] / fastest_peer:.2f}"}
    record("The whole pipeline", {"Clip": case} | cells(results) | speed_up)


def hold_contests(start, clip):
    """Among the runtimes, as the first video on a machine does."""
    seconds = next(frame.time for frame in reid_fast.read_video(clip.video) if frame.number == CONTEST_FRAMES)
    list(start("--end", seconds).results)


@pytest.mark.parametrize("case", ["MOT16-09-1080p", "MOT16-09-4K"])
def test_every(case, open_clip, options_for, timer, record):
    pytest.importorskip("trackeval")
    clip = open_clip(case)
    options = options_for(clip)
    starters = {f"`--every {every}`": partial(track, clip.video, *options, "--every", every) for every in (1, 3, 7)}
    hold_contests(starters["`--every 1`"], clip)
    list(starters["`--every 3`"]().results)  # where frames are skipped, the detector has other threads to choose for
    record("Skipping frames", {"Clip": case} | cells(race(starters, clip, timer)))


@pytest.mark.parametrize("case", ["MOT16-09-1080p", "M3SVD-thermal"])
def test_the_first_frame(case, open_clip, options_for, timer, record):
    clip = open_clip(case)
    options, seconds = options_for(clip), []
    hold_contests(partial(track, clip.video, *options), clip)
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
