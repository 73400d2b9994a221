import re

import msgspec
import pytest

from reid_fast import ReidError
from reid_fast.formats.networks import CONFIGS
from reid_fast.formats.recipe_files import BUILT_IN, default_settings, load_recipe
from tests.helpers import ROOT


@pytest.mark.parametrize("name", [path.stem for path in BUILT_IN.glob("*.toml")])
def test_built_in_recipes_survive_being_stored(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "r.toml").write_bytes(msgspec.toml.encode(recipe))
    assert load_recipe(tmp_path / "r.toml") == recipe


def test_a_file_inherits_and_overrides_win(tmp_path):
    text = '\ufeff# mine\r\nbase = "HFF-quick"\r\nseed = 4\r\n\r\n[Loss]\r\nMargin = 1\r\neps = 0.5\r\n'
    (tmp_path / "mine.toml").write_bytes(text.encode())
    recipe = load_recipe(tmp_path / "mine.toml", ["loss.eps = 25e-2", "model.mda=False", "model.last_stride=2"])
    assert (recipe.seed, recipe.loss.margin, recipe.loss.eps, recipe.model.mda) == (4, 1.0, 0.25, False)
    assert recipe.optimizer == load_recipe("hff-quick").optimizer


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optimiser.lr=1", "Did you mean 'optimizer.lr'"),
        ("model.detph=1", "Did you mean 'model.depth'"),
        ("zzz=1", "The keys are: seed"),
        ("optimizer.lr=-1", "optimizer.lr"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("optimizer.lr=0,01", "optimizer.lr"),
        ("model.height=5", ">= 32. Change model.height, such as to 256"),
        ("model.depth=\udce9", "not valid text"),
        ("model.name=osnet", "model.name to one of: hff, tfcnet, edge"),
        ("loss.centre=1", "other network"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_bad_overrides(override, cause):
    with pytest.raises(ReidError, match=cause):
        load_recipe("hff", [override])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[model]\ndept = 2", "model.depth"),
        ("seed = ", "not valid TOML"),
        ('base = "r.toml"', "itself"),
        ('base = "x"', "hff-quick"),
    ],
)
def test_bad_files(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(ReidError, match=cause):
        load_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize("text", ["3,1,0,0", "[3, 1, 0, 0]", "{3,1,0,0}"])
def test_a_list_as_people_type_it(text):
    assert load_recipe("tfcnet", [f"model.depths={text}"]).model.depths == (3, 1, 0, 0)


def test_the_manual_lists_every_key():
    listed = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "training.md").read_text()))
    assert {key for config in CONFIGS.values() for key in default_settings(config)} - listed == set()
