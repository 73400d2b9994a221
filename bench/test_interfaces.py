"""What a caller waits for around the network: starting, opening a bundle, decoding, cropping and resizing."""

import itertools
import json
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import reid_fast
from reid_fast.core.types import modality_codes
from reid_fast.data.generated import generated_clip, generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import decode, preprocess_batch
from reid_fast.evaluation.protocols import samples_of
from reid_fast.onboard.video.outputs import VideoWriter

CLIP_FRAMES, CLIP_PEOPLE, GALLERY_PICTURES = 300, 10, 500
LOAD = "import reid_fast, sys; reid_fast.load(sys.argv[1], 'cpu')"
FRAME_KINDS = {
    "1080p": ((1080, 1920, 3), np.uint8),
    "4K": ((2160, 3840, 3), np.uint8),
    "16-bit 640x512": ((512, 640), np.uint16),
}


def python(*arguments):
    """A function that runs a new Python process, and returns its standard output."""
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True, text=True).stdout


reid_fast_command = partial(python, "-m", "reid_fast")


def test_starting(timer, record):
    calls = {"import reid_fast": python("-c", "import reid_fast"), "reid-fast --help": reid_fast_command("--help")}
    for name, time in timer.race(calls).items():
        record("Commands", {"Model": "any", "New process": name, "ms": time})


def pytest_generate_tests(metafunc):
    if "bundle" in metafunc.fixturenames:
        bundles = metafunc.config.getoption("reid_bundles") or ["starter"]
        metafunc.parametrize(
            "bundle", bundles, ids=[Path(each).name for each in bundles], indirect=True, scope="module"
        )


@pytest.fixture(scope="module")
def bundle(request):
    """Each --bundle, or else the starter, once `check` has prepared it for this machine."""
    reid_fast_command("check", request.param, "--backend", "cpu", "--batch", 1, "--seconds", 0)()
    return Path(request.param)


def test_loading(bundle, timer, record):
    for name, time in timer.race({"import and load": python("-c", LOAD, bundle)}).items():
        record("Commands", {"Model": bundle.name, "New process": name, "ms": time})


def write_clip(subject, modality, video, mot_file):
    """Test crops walk about a drawn scene."""
    people = [[decode(sample.path)] for sample in samples_of(subject.dataset.protocols)[:CLIP_PEOPLE]]
    with closing(VideoWriter(video)) as writer, mot_file.open("w") as lines:
        for number, (frame, boxes, _) in enumerate(generated_clip(people, modality, CLIP_FRAMES), 1):
            writer.write(frame, number / 30)
            lines.writelines(f"{number},-1,{x1},{y1},{x2 - x1},{y2 - y1}\n" for x1, y1, x2, y2 in boxes)


def test_commands(subject, timer, record, tmp_path):
    bundle, trial = subject.bundle("int8"), subject.dataset.protocols[0].trials[0]
    query, pictures, folder = trial.query[0], trial.gallery[:GALLERY_PICTURES], tmp_path / "gallery"
    folder.mkdir()
    for number, sample in enumerate(pictures):
        (folder / f"{number}{sample.path.suffix}").symlink_to(sample.path.resolve())
    video, mot_file = tmp_path / "clip.mp4", tmp_path / "clip.txt"
    write_clip(subject, query.modality, video, mot_file)

    evaluate = reid_fast_command("evaluate", bundle, "--data", subject.data, "--json")
    gallery = "--gallery", folder, "--gallery-modality", pictures[0].modality
    search = reid_fast_command("search", bundle, query.path, "--modality", query.modality, *gallery)
    footage = video, "--modality", query.modality, "--detections", mot_file
    track = reid_fast_command("track", bundle, *footage)
    new_folders = (tmp_path / f"harvest-{number}" for number in itertools.count())

    def harvest():
        return reid_fast_command("harvest", *footage, "--model", bundle, "--out", next(new_folders))()

    expected = subject.scores(subject.vectors("int8")).mean_ap
    assert json.loads(evaluate())["mean_ap"] == pytest.approx(expected, abs=0.002)
    assert len(track().splitlines()) == CLIP_FRAMES
    assert read_dataset(Path(harvest().strip())).train

    calls = {
        "import and load the int8 bundle": python("-c", LOAD, bundle),
        f"evaluate, {len(subject.truth.images):,} images": evaluate,
        f"search, {len(pictures)} images": search,
        f"track, {CLIP_FRAMES} frames of 768x480 with {CLIP_PEOPLE} people": track,
        "harvest, the same clip": harvest,
    }
    for name, time in timer.race(calls).items():
        record("Commands", {"Model": subject.name, "New process": name, "ms": time})
    for precision, seconds in subject.build_seconds.items():
        timer.add(precision, [seconds], "build")
        name = f"build in {precision} (once, with torch imported)"
        record("Commands", {"Model": subject.name, "New process": name, "ms": round(1e3 * seconds)})


def random_boxes(rng, count, height, width):
    """Three times as high as wide, and 3% to 30% of the frame's height."""
    corners = rng.uniform(0, 0.7, (count, 2)) * [width, height]
    return np.hstack([corners, corners + rng.uniform(0.01, 0.1, (count, 1)) * [height, 3 * height]])


@pytest.mark.parametrize("count", [1, 20, pytest.param(300, marks=pytest.mark.full)])
def test_embedding(bundle, request, timer, record, count):
    """What each way of passing pictures adds to the network's own time. The files are those of --data."""
    model, rng = reid_fast.load(bundle, "cpu"), np.random.default_rng(0)
    modality, data = model.modalities[0], Path(request.config.getoption("reid_data") or generated_set())
    paths = [sample.path for sample in samples_of(read_dataset(data).protocols) if sample.modality == modality]
    files, modalities = list(np.resize(paths, count)), [modality] * count
    pixels = preprocess_batch(files, model.size, modalities)
    calls = {
        "Network alone": partial(model.embed_pixels, pixels, modality_codes(modalities)),
        "Arrays": partial(model.embed, [decode(path) for path in files], modality),
        "Files": partial(model.embed, files, modality),
    }
    np.testing.assert_array_equal(calls["Files"](), calls["Arrays"]())
    for name, (shape, dtype) in FRAME_KINDS.items():
        boxes = random_boxes(rng, count, *shape[:2])
        calls[name] = partial(model.embed_boxes, rng.integers(256, size=shape, dtype=dtype), boxes, modality)
    times = timer.race(calls)
    alone = times.pop("Network alone")
    added = {name: f"{time['ms'] / alone['ms'] - 1:+.0%}" for name, time in times.items()}
    record("Embedding", {"Model": bundle.name, "Crops": count, "Network alone, ms": alone, **added})
