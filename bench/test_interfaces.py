"""What a caller waits for around the network: starting, opening a bundle, decoding, cropping and resizing."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from reid_fast.core.types import modality_codes
from reid_fast.data.generated import generated_clip
from reid_fast.data.preprocess import decode, preprocess_batch
from reid_fast.evaluation.protocols import samples_of
from reid_fast.onboard.video.outputs import VideoWriter

FRAMES = 300


def python(*arguments):
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def test_starting(timer, record):
    calls = {
        "import reid_fast": python("-c", "import reid_fast"),
        "reid-fast --help": python("-m", "reid_fast", "--help"),
    }
    for name, time in timer.race(calls).items():
        record("Commands", {"Model": "any", "New process": name, "ms": time})
        assert time["ms"] < 300


def write_clip(subject, video, modality):
    """Ten people walk about. Gives the MOT file of their boxes."""
    people = [[decode(sample.path)] for sample in samples_of(subject.dataset.protocols)[:10]]
    with closing(VideoWriter(video)) as writer, video.with_suffix(".txt").open("w") as detections:
        for number, (frame, boxes, _) in enumerate(generated_clip(people, modality, FRAMES), 1):
            writer.write(frame, number / 30)
            detections.writelines(f"{number},-1,{x},{y},{right - x},{low - y}\n" for x, y, right, low in boxes)
    return video.with_suffix(".txt")


def test_commands(subject, timer, record, tmp_path):
    bundle, trial = subject.bundle("int8"), subject.dataset.protocols[0].trials[0]
    query, images = trial.query[0], len(samples_of(subject.dataset.protocols))
    for number, sample in enumerate(trial.gallery[:500]):
        (tmp_path / f"{number}{sample.path.suffix}").symlink_to(sample.path.resolve())
    search = "search", bundle, query.path, "--modality", query.modality, "--gallery", tmp_path
    video = tmp_path / "clip.mp4"  # which search passes over
    track = (
        "track",
        bundle,
        video,
        "--modality",
        query.modality,
        "--detections",
        write_clip(subject, video, query.modality),
    )
    calls = {
        "import and load the int8 bundle": python("-c", "import reid_fast, sys; reid_fast.load(sys.argv[1])", bundle),
        f"evaluate, {images:,} images": python("-m", "reid_fast", "evaluate", bundle, "--data", subject.data),
        f"search, {number + 1} images": python("-m", "reid_fast", *search, "--gallery-modality", sample.modality),
        f"track, {FRAMES} frames of 768x480 with 10 people": python("-m", "reid_fast", *track),
    }
    for name, time in timer.race(calls).items():
        record("Commands", {"Model": subject.name, "New process": name, "ms": time})
    for precision, seconds in subject.build_seconds.items():
        name = f"build in {precision} (once, with torch imported)"
        record("Commands", {"Model": subject.name, "New process": name, "ms": round(1e3 * seconds)})


@pytest.mark.parametrize("count", [1, 20, 300])
def test_embedding(subject, timer, record, count):
    model, rng = subject.engine("int8"), np.random.default_rng(0)
    modality = model.modalities[0]
    files = list(np.resize([s.path for s in samples_of(subject.dataset.protocols) if s.modality == modality], count))
    arrays, modalities = [decode(path) for path in files], [modality] * count
    np.testing.assert_array_equal(model.embed(files, modality), model.embed(arrays, modality))
    calls = {
        "Network alone": partial(
            model.embed_pixels, preprocess_batch(files, model.size, modalities), modality_codes(modalities)
        ),
        "Arrays": partial(model.embed, arrays, modality),
        "Files": partial(model.embed, files, modality),
    }
    for name, shape, dtype in (
        ("1080p", (1080, 1920, 3), "u1"),
        ("4K", (2160, 3840, 3), "u1"),
        ("16-bit 640x512", (512, 640), "u2"),
    ):
        corners = rng.uniform(0, 0.7, (count, 2)) * shape[1::-1]
        boxes = np.hstack([corners, corners + rng.uniform(0.01, 0.1, (count, 1)) * [shape[0], 3 * shape[0]]])
        calls[name] = partial(model.embed_boxes, rng.integers(256, size=shape, dtype=dtype), boxes, modality)
    times = timer.race(calls)
    alone = times.pop("Network alone")
    extra = {name: f"{time['ms'] / alone['ms'] - 1:+.0%}" for name, time in times.items()}
    record("Embedding", {"Model": subject.name, "Crops": count, "Network alone, ms": alone, **extra})
