"""Runs and bundles from earlier releases have to keep opening, and to keep giving the same embeddings.

tests/stored/<network>-<format> holds the text files of a run and of its bundle as that format wrote them, with the
weights' names and shapes. The values are drawn from the names, so no weights need be kept. Never edit a folder
there: add one for a new format.

tests/stored/bundles/<release>-<network>-<precision>.tar.xz holds a whole `bundle` as that release built it, kernels
included, and in `embeddings.txt` what its run gave for `block_pictures()`. Each is a tiny test recipe trained on
generated people, with all but 3% of its larger weights held at zero so that it compresses. Add one for each release.
An `imported` one is `network()` of test_imported.py, and its embeddings are what that ONNX file gave.
0.3.0-edge-int8 also holds its `run`, one of that run's training pictures, and a calibrated gallery, `team.db`.
format3-adapted is 0.3.0-imported adapted to the cameras `warm` and `heat` of test_adapting.py, with a gallery too.

tests/stored/detectors/<format>.tar.xz holds a `run` of the thermal detector, thinned like the bundles, and in
`found.txt` the boxes and scores that it gave for `warm_figures()`.
"""

import json
import shutil
import tarfile
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import reid_fast
from reid_fast.core.files import read_metadata
from reid_fast.data.dataset import Sample
from reid_fast.data.fingerprints import fingerprints_of, training_fingerprints
from reid_fast.data.preprocess import preprocess_crop
from reid_fast.formats.bundle import FORMAT, MANIFEST, Manifest
from reid_fast.formats.run import WEIGHTS, Run
from reid_fast.formats.thermal import DetectorRun
from reid_fast.onboard.detection.thermal import draw_figure
from reid_fast.training.thermal.loop import load_network
from tests.helpers import ROOT, STORED_BUNDLES, unpack_bundle

each_release = pytest.mark.parametrize("stored", sorted((ROOT / "tests" / "stored").glob("*-?")), ids=lambda p: p.name)
each_bundle = pytest.mark.parametrize("name", sorted(path.name[: -len(".tar.xz")] for path in STORED_BUNDLES.iterdir()))
LOWEST_COSINE = {"fp32": 0.99999, "fp16": 0.9999, "int8": 0.99}


def weight(name, shape):
    if name.endswith("num_batches_tracked"):
        return np.array(0)
    noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name in ("mean", "std"):
        return (100 + 20 * noise).astype(np.float32)
    if name.endswith(("running_var", "weight")) and len(shape) == 1:
        return (1 + noise / 2).astype(np.float32)
    return (noise * (2 / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1)).astype(np.float32)


def embeddings(stored, folder):
    shutil.copytree(stored, folder, ignore=shutil.ignore_patterns(MANIFEST))
    shapes = json.loads((stored / "shapes.json").read_text())
    save_file({name: weight(name, shape) for name, shape in shapes.items()}, folder / WEIGHTS)
    image = np.random.RandomState(0).randint(256, size=(50, 20, 3)).astype(np.uint8)
    model = reid_fast.load(folder, "cpu")
    return model.embed([image, preprocess_crop(image, model.size, "infrared")], ["visible", "infrared"])


@each_release
def test_a_stored_run_gives_the_embeddings_that_it_gave(stored, tmp_path):
    np.testing.assert_allclose(embeddings(stored, tmp_path / "run"), np.loadtxt(stored / "embeddings.txt"), atol=1e-4)


@each_release
def test_a_stored_manifest_describes_the_same_network(stored):
    assert read_metadata(stored / MANIFEST, Manifest, FORMAT, "").model == Run.open(stored).recipe.model


def block_pictures():
    """Four pictures of coloured blocks, and their modalities."""
    rng = np.random.RandomState(0)
    pictures = [np.kron(rng.randint(256, size=(5, 2, 3)), np.ones((10, 10, 1))).astype(np.uint8) for _ in range(4)]
    return pictures, ["visible", "infrared"] * 2


def lowest_cosine(bundle, recorded):
    model, (pictures, modalities) = reid_fast.load(bundle, "cpu"), block_pictures()
    # Colours that fit no thermal palette are refused as infrared, so those pictures are made grey first.
    crops = [preprocess_crop(picture, model.size, m) for picture, m in zip(pictures, modalities, strict=True)]
    return (model.embed(crops, modalities) * recorded).sum(axis=1).min()


@each_bundle
def test_a_stored_bundle_runs_and_passes_its_check(name, tmp_path, cli):
    bundle, recorded = unpack_bundle(name, tmp_path)
    assert lowest_cosine(bundle, recorded) >= LOWEST_COSINE[name.rpartition("-")[2]]
    result = cli("check", bundle, "--backend", "cpu", "--batch", 1, "--seconds", 0)
    assert result.ok, result.err


def test_a_stored_bundle_can_be_built_again(tmp_path, cli):
    bundle, recorded = unpack_bundle("0.2.0-edge-int8", tmp_path)
    result = cli("build", bundle, "--backend", "cpu", "--out", "again")
    assert result.ok, result.err
    assert lowest_cosine(tmp_path / "again", recorded) >= LOWEST_COSINE["fp32"]


def test_a_stored_imported_bundle_keeps_its_galleries_when_built_again(tmp_path, cli):
    bundle, recorded = unpack_bundle("0.3.0-imported-fp16", tmp_path)
    assert cli("build", bundle, "--backend", "cpu", "--out", "again").ok
    assert lowest_cosine(tmp_path / "again", recorded) >= LOWEST_COSINE["fp32"]
    assert {reid_fast.load(folder, "cpu").checksum[:16] for folder in (bundle, "again")} == {"7f3ba378d559ebb5"}


def test_a_stored_bundle_keeps_its_calibration(tmp_path):
    bundle, _ = unpack_bundle("0.2.0-edge-int8", tmp_path)
    calibration = reid_fast.load(bundle, "cpu").calibration()
    assert (calibration.rate, calibration.people) == (0.01, 3)
    assert (calibration.subspaces, calibration.from_validation, training_fingerprints(bundle)) == ({}, False, set())


@pytest.mark.parametrize("kind", ["run", "bundle"])
def test_a_stored_model_knows_its_training_pictures_and_opens_its_gallery_whole(kind, tmp_path):
    _, recorded = unpack_bundle("0.3.0-edge-int8", tmp_path)
    assert lowest_cosine(tmp_path / kind, recorded) >= LOWEST_COSINE["int8"]
    (fingerprint,) = fingerprints_of([Sample(tmp_path / "trained-on.png", "0001", "infrared", 0)])
    assert fingerprint in training_fingerprints(tmp_path / kind)

    with reid_fast.Gallery(tmp_path / "team.db", reid_fast.load(tmp_path / kind, "cpu"), create=False) as gallery:
        assert gallery.entries() == [("Zoë", 0, 1, 0), ("ana", 1, 0, 1)]
        own = gallery.own_calibration
        assert (own.rate, own.from_validation, own.min_height) == (0.5, True, {"visible": 32, "infrared": 24})
        assert own.subspaces["visible"].novelty(recorded[:1]) == pytest.approx([0.509], abs=0.005)
        assert gallery.thresholds("visible")["visible"].score == pytest.approx(0.1341, abs=1e-4)
        assert [match.reason for match in gallery.search(recorded[0], "visible")[0]] == [None, "below threshold"]


def warm_figures():
    picture = np.full((96, 128), 60, np.uint8)
    draw_figure(picture, 30, 40, 24, 220)
    draw_figure(picture, 90, 50, 60, 200)
    return picture


@pytest.mark.parametrize("stored", sorted((ROOT / "tests" / "stored" / "detectors").iterdir()), ids=lambda p: p.name)
def test_a_stored_detector_finds_what_it_found_and_can_be_fine_tuned(stored, tmp_path):
    with tarfile.open(stored) as archive:
        archive.extractall(tmp_path, filter="data")
    recorded = np.loadtxt(tmp_path / "found.txt", ndmin=2)
    boxes, scores = reid_fast.Detector(tmp_path / "run", "cpu")(warm_figures())
    np.testing.assert_allclose(boxes[: len(recorded)], recorded[:, :4], atol=3)
    np.testing.assert_allclose(scores[: len(recorded)], recorded[:, 4], atol=0.05)
    assert DetectorRun.open(tmp_path / "run").recipe.seed == 1
    load_network(tmp_path / "run")
