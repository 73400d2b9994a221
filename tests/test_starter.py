"""The model that comes with the package.

tests/stored/gallery-starter.sql was made with it from `people(0)`. Never edit that file, or the checksum below.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import reid_fast
from reid_fast.data.generated import Appearance, draw
from reid_fast.formats import packaged
from reid_fast.formats.bundle import WEIGHTS, Bundle
from reid_fast.formats.packaged import PACKAGED, find_model
from reid_fast.formats.run import Run
from reid_fast.models.trained import Trained
from tests.helpers import ROOT, SHARED, needs_real_data

STARTER = PACKAGED / "starter"
# Galleries are tied to these weights. Better ones go beside them under a new name, such as starter-2.
CHECKSUM = "de0616c916aafc0a29b9fedfce2f06c884d9af9a0fcc6d84a9e0f0783cf12de3"
NAMES = [f"person-{number}" for number in range(4)]


def people(view):
    """A picture of each of `NAMES`, by a generator that the starter has not learnt from."""
    appearances, rng = np.random.default_rng(7), np.random.default_rng(view)
    return [draw(Appearance.random(appearances), "visible", rng)[::2, ::2] for _ in NAMES]


@pytest.fixture(scope="module")
def starter():
    return reid_fast.load("starter", "cpu")


@pytest.fixture
def stored_gallery(tmp_path):
    with closing(sqlite3.connect(tmp_path / "team.db")) as db:
        db.executescript((ROOT / "tests" / "stored" / "gallery-starter.sql").read_text())
    return tmp_path / "team.db"


def test_it_is_a_small_whole_bundle_whose_weights_never_change(starter):
    bundle = Bundle.open(STARTER)
    assert {bundle.file(name).name for name in bundle.manifest.files} >= {WEIGHTS, "calibration.json"}
    assert (starter.checksum, starter.modalities) == (CHECKSUM, ("visible", "infrared"))
    assert sum(path.stat().st_size for path in STARTER.iterdir()) < 8_000_000


def test_its_fp16_weights_give_the_engine_s_embeddings(starter):
    reference = Trained.open(STARTER).reference("cpu")
    assert (reference.embed(people(1), "visible") * starter.embed(people(1), "visible")).sum(axis=1).min() > 0.99


def test_a_later_starter_does_not_strand_this_one_s_galleries(made, stored_gallery, tmp_path, monkeypatch, cli):
    later_package = tmp_path / "pretrained"
    shutil.copytree(STARTER, later_package / "starter")
    shutil.copytree(made.bundle("edge", "fp16"), later_package / "starter-2")
    monkeypatch.setattr(packaged, "PACKAGED", later_package)
    model = reid_fast.load("starter", "cpu")
    with reid_fast.Gallery(stored_gallery, model) as gallery:
        found = gallery.search(model.embed(people(0), "visible"), "visible", k=1)
    assert [best.name for (best,) in found] == NAMES
    assert min(best.score for (best,) in found) > 0.99
    with pytest.raises(reid_fast.ReidError, match=r"holds vectors of starter .* Use the first model"):
        reid_fast.Gallery(stored_gallery, reid_fast.load("starter-2", "cpu"))
    assert cli("gallery", "migrate", stored_gallery, "--model", "starter-2").ok
    assert "holds vectors of starter-2" in cli("gallery", "calibrate", stored_gallery, "--model", "starter").err


def test_only_a_model_of_the_user_s_own_takes_the_name(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("starter").mkdir()
    assert find_model("starter") == STARTER
    for other in ("runs/starter", "starter/..", "..", ".", "", "missing"):
        assert find_model(other) == Path(other)
    shutil.copytree(made.run("edge"), "starter", dirs_exist_ok=True)
    assert find_model("starter") == Path("starter")


def test_its_calibration_names_within_a_modality_and_never_across(starter, tmp_path):
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(starter.dimension, 20)))[0].T
    for enrolled, other in (("visible", "infrared"), ("infrared", "visible")):
        with reid_fast.Gallery(tmp_path / f"{enrolled}.db", starter) as gallery:
            for number, vector in enumerate(vectors):
                gallery.add(str(number), vector, enrolled)
            assert 0.5 < gallery.thresholds(enrolled)[enrolled].score < 0.98
            assert gallery.search(vectors[0], other, k=1)[0][0].reason == "no threshold"


def test_commands_take_its_name(cli, data):
    for name, picture in zip(NAMES[:2], people(0), strict=False):
        Image.fromarray(picture).save(f"{name}.png")
        assert cli("gallery", "add", "g.db", name, f"{name}.png", "--model", "starter", "--modality", "visible").ok
    found = cli("search", "starter", "person-1.png", "--gallery", "g.db", "--modality", "visible", "--json")
    assert found.ok, found.err
    assert found.out.index('"person-1"') < found.out.index('"person-0"')
    assert json.loads(cli("evaluate", "starter", "--data", data, "--json").out)["queries"] == 15
    assert json.loads(cli("check", "starter", "--batch", 1, "--seconds", 0, "--json").out)["passed"]
    assert f"Bundle: {STARTER} (int8" in cli("build", "starter").out
    assert "an input of this command" in cli("build", "starter", "--out", STARTER, "--overwrite").err


@pytest.mark.parametrize("recipe", [(), ("--recipe", "edge")])
def test_fine_tuning_starts_from_it(cli, data, recipe):
    settings = "--steps", 1, "--set", "optimizer.lr=1e-9", "--set", "batch.identities=2", "--set", "validation=0"
    result = cli("train", "--finetune", "starter", "--teacher", "starter", *recipe, "--data", data, *settings)
    assert result.ok, result.err
    run = Run.open(Path(result.out.strip()))
    assert (run.recipe.model.stages, run.recipe.optimizer.name) == (2.5, "adamw")
    before, after = (load_file(file)["backbone.layer3.0.conv2.weight"] for file in (STARTER / WEIGHTS, run.weights))
    torch.testing.assert_close(before.float(), after)


@needs_real_data
def test_it_finds_people_on_cameras_that_it_has_not_seen(cli):
    assert json.loads(cli("evaluate", "starter", "--data", SHARED / "pku", "--json").out)["mean_ap"] > 0.39
