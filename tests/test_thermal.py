"""The thermal detector: the shipped one, its parts, and training one."""

import json
from functools import partial

import cv2
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from reid_fast import Detector, ReidError
from reid_fast.cli.photos import PhotoOptions, crops_of
from reid_fast.data.labelled_frames import LabelledFrame, read_labelled_frames
from reid_fast.data.preprocess import decode
from reid_fast.data.thermal import pyramid, to_grey
from reid_fast.evaluation.detection import DetectionMetrics, match, score_detector
from reid_fast.formats.run import STATE, WEIGHTS
from reid_fast.formats.thermal import FORMAT, INPUT, ONNX_FILE, OUTPUT, SHIPPED, DetectorRecipe, DetectorRun
from reid_fast.models.thermal import detection_loss
from reid_fast.onboard.detection import thermal
from reid_fast.onboard.detection.mot import MotFile
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.int8 import is_quantised, with_signed_activations, without_quantisation
from reid_fast.training.thermal import loop
from reid_fast.training.thermal.mosaics import Mosaics, point_targets
from tests.doubles import ColourModel
from tests.helpers import SHARED, needs_real_data, through_rtx

NOTHING = np.zeros((0, 4))


def scene(size, *figures):
    """A picture with a warm figure for each x, y and height, and the figures' boxes."""
    rng = np.random.default_rng(0)
    picture = cv2.resize(rng.uniform(50, 80, (4, 4)), size[::-1])
    for figure in figures:
        thermal.draw_figure(picture, *figure, 210)
    picture = cv2.GaussianBlur(picture, (3, 3), 0) + rng.normal(0, 1.5, size)
    boxes = [(x - 0.22 * height, y - height / 2, x + 0.22 * height, y + height / 2) for x, y, height in figures]
    return picture.astype(np.uint8), np.reshape(boxes, (-1, 4))


@pytest.fixture(scope="module")
def detect():
    return Detector(backend="cpu", threads=1)


def confident(found):
    return found.boxes[found.scores >= 0.5]


@pytest.mark.parametrize(
    ("size", "figure"),
    [
        ((512, 640), (500, 400, 24)),
        ((512, 640), (300, 200, 90)),
        ((512, 640), (300, 250, 240)),
        ((512, 640), (320, 256, 490)),
        ((61, 83), (40, 30, 40)),
        ((1080, 1920), (1500, 540, 1000)),
    ],
)
def test_one_person_of_any_size_gives_one_box(detect, size, figure):
    picture, people = scene(size, figure)
    assert match(confident(detect(picture)), people, NOTHING)[0].tolist() == [True]


def test_sixteen_bits_false_colour_and_black_hot_give_the_same_people(detect):
    picture, people = scene((120, 160), (40, 60, 70), (120, 50, 50))
    false_colour = cv2.applyColorMap(picture, cv2.COLORMAP_INFERNO)
    for frame, color in [
        (cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB), "rgb"),
        (7000 + 3 * picture.astype(np.uint16), "rgb"),
        (255 - picture, "black-hot"),
        (false_colour, "bgr"),
        (false_colour[..., ::-1], "rgb"),
    ]:
        assert match(confident(detect(frame, color)), people, NOTHING)[0].tolist() == [True, True]


@pytest.mark.parametrize("fire", [0, 20_000])
def test_a_distant_person_keeps_their_contrast_in_sixteen_bits(fire):
    counts = np.random.default_rng(0).integers(7000, 7040, (512, 640), np.uint16)
    counts[100:120, 100:110], counts[:8, :8], counts[300, 300] = 7400, 7000 + fire, 65535
    grey = to_grey(counts)
    assert grey[110, 105] == 255 and 80 <= grey[400:].max() <= 90
    assert np.array_equal(to_grey(65535 - counts, "black-hot"), grey)
    assert not to_grey(np.full((1, 1), 7000, np.uint16)).any()


def test_empty_frames_of_odd_sizes_show_nobody(detect):
    for size in [(1, 1), (2, 700), (700, 2), *((32 * rows, 40) for rows in range(1, 15))]:
        assert not len(confident(detect(np.full(size, 90, np.uint8))))


def test_infrared_video_and_photos_need_no_detector(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("reid_fast.load", lambda *_: ColourModel())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    picture, people = scene((480, 640), (400, 250, 200))
    (tmp_path / "frames").mkdir()
    for name in "abc":
        cv2.imwrite(str(tmp_path / "frames" / f"{name}.png"), picture)

    result = cli("track", "colours", "frames", "--modality", "infrared")
    (track,) = json.loads(result.out.splitlines()[-1])["tracks"]
    assert match(np.array([track["box"]], float), people, NOTHING)[0].all()
    assert "reid-fast detector" in cli("track", "colours", "frames", "--modality", "visible").err

    (crop,) = crops_of([tmp_path / "frames" / "a.png"], ["infrared"], "rgb", PhotoOptions(backend="cpu"))
    assert crop.shape == pytest.approx((200, 88), rel=0.25) and np.mean(crop > 150) > 0.3


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_the_pyramid_ends_where_the_tallest_person_fits(height, width):
    *_, (last, factor) = pyramid(np.zeros((height, width), np.uint8))
    assert max(last.shape) <= 128 or min(last.shape) < 3
    assert abs(last.shape[0] * factor - height) < factor


@needs_real_data
def test_real_frames_from_a_drone(detect):
    truth, frames = MotFile(SHARED / "hit_uav" / "boxes.txt"), sorted((SHARED / "hit_uav").glob("*.jpg"))
    found = [match(confident(detect(decode(path))), truth(n).boxes, NOTHING)[0] for n, path in enumerate(frames, 1)]
    assert np.hstack(found).sum() >= 0.75 * 116
    assert np.hstack(found).mean() >= 0.8


def test_the_shipped_graph_is_its_weights_and_builds_for_tensorrt(tmp_path):
    int8 = onnx.load(SHIPPED / ONNX_FILE)
    assert is_quantised(int8) and sum(path.stat().st_size for path in SHIPPED.iterdir()) < 4e6
    forms = [without_quantisation(int8), with_signed_activations(int8), int8]
    probe = next(thermal.probes((256, 320)))
    exact, *quantised = (OnnxRuntimeSession(form).run(probe) for form in forms)
    assert all(thermal.maps_agree(exact, outputs) for outputs in quantised)
    with torch.no_grad():
        expected = loop.load_network(SHIPPED)(torch.from_numpy(probe[INPUT])).numpy()
    expected[:, :4] += np.mean(exact[OUTPUT][:, :4] - expected[:, :4])  # the scores were shifted
    assert thermal.maps_agree({OUTPUT: expected}, exact)
    for changed in (slice(4), slice(4, None)):  # the scores, and the boxes
        wrong = exact[OUTPUT].copy()
        wrong[:, changed] += 0.4
        assert not thermal.maps_agree(exact, {OUTPUT: wrong})

    for name, form in zip("ab", forms, strict=False):
        for axis, side in zip(form.graph.input[0].type.tensor_type.shape.dim[2:], (512, 640), strict=True):
            axis.dim_value = side
        onnx.save(form, tmp_path / name)
    assert min(through_rtx(tmp_path / "a", tmp_path / "b")) > 100_000


def test_int8_that_fails_parity_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, picture = onnx.load(SHIPPED / ONNX_FILE), scene((96, 96), (40, 50, 50))[0]
    onnx.save(without_quantisation(model), tmp_path / "fp32.onnx")
    scales = {node.input[1] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    for tensor in model.graph.initializer:
        if tensor.name in scales and not tensor.dims:
            tensor.CopyFrom(onnx.numpy_helper.from_array(3 * onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, tmp_path / "wrong.onnx")
    exact, checked = (Detector(tmp_path / name, "cpu")(picture) for name in ("fp32.onnx", "wrong.onnx"))
    assert len(exact.boxes) and np.array_equal(exact.boxes, checked.boxes)


def test_a_newer_format_is_refused(tmp_path):
    model = onnx.load(SHIPPED / ONNX_FILE)
    model.metadata_props[0].value = str(FORMAT + 1)
    onnx.save(model, tmp_path / "new.onnx")
    with pytest.raises(ReidError, match="Upgrade"):
        Detector(tmp_path / "new.onnx")


def test_maps_that_minimise_the_loss_decode_to_the_labels():
    people = np.array([[3.0, 5, 11, 21], [13, 6, 21, 20], [30, 4, 56, 60]])
    heat, counts, targets = point_targets(people, np.array([[0.0, 40, 16, 60]]), (64, 64))
    labels = [torch.from_numpy(array) for array in (heat[None], counts[None], np.insert(targets, 0, 0, axis=1))]
    maps = torch.zeros(1, 20, 8, 8)
    maps[:, :4] = -3
    optimizer = torch.optim.Rprop([maps.requires_grad_()])
    for _ in range(80):
        optimizer.zero_grad()
        detection_loss(maps, *labels).backward()
        optimizer.step()
    boxes = confident(thermal.decode(maps.detach().numpy()))
    gaps = np.abs(boxes[:, None] - people).max(axis=2)
    assert gaps.min(axis=0).max() < 1 and gaps.min(axis=1).max() < 1
    assert (maps[0, :4, 5:7, :2] == -3).all()  # the ignored region


def test_matching_and_average_precision():
    people, ignored = np.array([[0.0, 0, 10, 10], [20, 0, 30, 10]]), np.array([[50.0, 0, 90, 90]])
    boxes = np.array([[0.0, 0, 10, 9], [0, 0, 10, 10], [60, 0, 70, 10], [20, 0, 30, 5], [40, 0, 52, 10]])
    is_person, counts = match(boxes, people, ignored)
    assert (is_person.tolist(), counts.tolist()) == ([1, 0, 0, 1, 0], [1, 1, 0, 1, 1])
    metrics = DetectionMetrics(np.array([0.9, 0.8, 0.6, 0.2]), is_person[counts], np.arange(4) == 1, 4, 2)
    assert metrics.ap50 == pytest.approx((26 + 25 * 2 / 3) / 101)
    assert (metrics.recall(0.5), metrics.precision(0.7), metrics.false_per_empty_frame(0.5)) == (0.5, 0.5, 0.5)
    assert metrics.best_threshold() == 0.6


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    """YOLO labels for what the shipped detector takes for nobody: flat, cold rings."""
    folder, rng = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    for number in range(30):
        picture, rows = scene((128, 160))[0] + 90, []
        for x, y in np.array([[35, 35], [120, 35], [35, 95], [120, 95]]) + rng.integers(-12, 12, (4, 2)):
            cv2.ellipse(picture, (x, y), (20, 7), 0, 0, 360, 20, 3)
            rows.append(f"0 {x / 160} {y / 128} {44 / 160} {18 / 128}\n")
        cv2.imwrite(str(folder / f"{number:02}.png"), picture)
        (folder / f"{number:02}.txt").write_text("".join(rows))
    return folder


def test_boxes_follow_their_pictures_through_the_mosaics(discs, monkeypatch):
    monkeypatch.setattr(Mosaics, "_vary_tone", lambda self, tile, rng: tile)
    batch = Mosaics(read_labelled_frames(discs).train).batch(8, np.random.default_rng(0))
    is_ring = batch.pictures[:, 0] < 100
    is_covered = batch.counts.repeat(4, axis=1).repeat(4, axis=2) == 0
    for index, left, top, right, bottom in np.unique(batch.targets[:, [0, 3, 4, 5, 6]], axis=0).astype(int):
        assert is_ring[index, top:bottom, left:right].any()
        is_covered[index, top : bottom + 1, left : right + 1] = True
    assert is_covered[is_ring].mean() > 0.97


def test_a_false_box_in_an_empty_frame_is_found_and_shown_more_often(discs, tmp_path, monkeypatch):
    cv2.imwrite(str(tmp_path / "statue.png"), scene((512, 640), (500, 100, 40))[0])
    frames = [*read_labelled_frames(discs).train, LabelledFrame(tmp_path / "statue.png", NOTHING, NOTHING)]
    mistakes = loop.find_mistakes(loop.load_network(SHIPPED), frames)
    assert mistakes[0][:3] == pytest.approx((len(frames) - 1, 500, 100), abs=8)
    monkeypatch.setattr(Mosaics, "_vary_tone", lambda self, tile, rng: tile)
    plain, mined = (Mosaics(frames, 0, found).batch(12, np.random.default_rng(0)) for found in ([], mistakes))
    with_statue = [(batch.pictures > 200).any(axis=(1, 2, 3)).sum() for batch in (plain, mined)]
    assert with_statue[0] <= 1 and with_statue[1] >= 4


def test_fine_tuning_learns_a_new_kind_of_person(cli, discs, detect, tmp_path):
    train = partial(cli, "train", "--recipe", "detector", "--data", discs, "--out", "run")
    result = train("--steps", 50, "--set", "batch=1", "--set", "lr=4e-3")
    assert result.ok and result.out.strip() == f"run/{ONNX_FILE}"
    frames = read_labelled_frames(discs).validation
    before, after = (score_detector(each, frames) for each in (detect, Detector(tmp_path / "run", "cpu")))
    assert before.recall(0.5) < 0.1 and after.recall(0.5) > 0.8 and after.ap50 > 0.9
    assert json.loads((tmp_path / "run" / "detector.json").read_text())["recipe"]["steps"] == 50
    assert "already holds a run" in train().err
    assert "other settings" in train("--resume", "--steps", 60).err
    assert cli("train", "--resume", "--out", "run").out == result.out
    assert "Its keys are" in cli("train", "--finetune", "run", "--data", discs, "--set", "epochs=1").err
    assert "--data" in cli("train", "--recipe", "detector").err
    assert not (tmp_path / "runs").exists()


def test_an_interrupted_run_ends_with_the_same_weights(discs, tmp_path, monkeypatch):
    run = DetectorRun(FORMAT, DetectorRecipe(pretrained=False, steps=3, batch=1), str(discs))
    frames = read_labelled_frames(discs).train
    monkeypatch.setattr(loop, "_STEPS_BETWEEN_CHECKPOINTS", 2)
    monkeypatch.setattr(loop, "best_device", lambda: torch.device("cpu"))
    with monkeypatch.context() as patch:  # which leaves the checkpoint of step 2
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        loop.fit(run, frames, tmp_path)
    whole = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    assert (tmp_path / STATE).exists()
    loop.fit(run, frames, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / WEIGHTS), whole)
    assert not (tmp_path / STATE).exists()
