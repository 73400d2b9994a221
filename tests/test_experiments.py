import json

import pytest
import torch

from reid_fast.formats.recipe_files import EXPERIMENTS, load_experiment, load_recipe
from reid_fast.formats.run import WEIGHTS
from reid_fast.models.registry import create_network
from tests.helpers import ROOT, TINY
from tests.trees import regdb_tree


@pytest.mark.parametrize("name", sorted(path.stem for path in EXPERIMENTS.glob("*.toml")))
def test_every_variant_is_a_distinct_recipe_whose_network_can_be_made(name):
    recipes = [load_recipe(f"{name}/{variant}") for variant in load_experiment(name).variants]
    assert len(set(recipes)) == len(recipes)
    for config in {recipe.model for recipe in recipes}:
        with torch.device("meta"):
            assert create_network(config, ["visible"]).dimension in (768, 3072)
    assert f"`{name}`" in (ROOT / "docs" / "experiments.md").read_text()


def test_a_family_runs_over_trials_and_seeds_and_is_not_trained_twice(cli, data, tmp_path):
    regdb = regdb_tree(tmp_path / "regdb", data)
    command = "experiment", "hff-partner", "--data", regdb, "--base", TINY, "--steps", 2, "--trials", 2, "--seeds", 2
    rows = json.loads(cli(*command, "--json").out)
    assert [(row["variant"], row["runs"]) for row in rows] == [("mean", 4), ("identity", 4)] * 2
    assert rows[0]["deviation"]["mean_ap"] > 0

    weights = {path: path.stat().st_mtime_ns for path in tmp_path.rglob(WEIGHTS)}
    mean, deviation = (100 * rows[0][key]["mean_ap"] for key in ("mean", "deviation"))
    assert f"{mean:.1f} ± {deviation:.1f}" in cli(*command).out
    assert "validation identities" in cli(*command, "--validation").out
    assert weights == {path: path.stat().st_mtime_ns for path in tmp_path.rglob(WEIGHTS)}

    # A model is scored on the split that it was trained for, in which its test identities are unseen.
    runs = sorted(tmp_path.glob("runs/*/mean/*"))
    scores = [json.loads(cli("evaluate", run, "--data", regdb, "--json").out)["mean_ap"] for run in runs]
    assert sum(scores) / 4 == pytest.approx(rows[0]["mean"]["mean_ap"])


def test_mistakes_stop_an_experiment_before_it_trains(cli, data, tmp_path):
    command = "experiment", "hff-components", "--data", data
    assert "varies model.nca" in cli(*command, "--set", "model.nca=true").err
    assert "1 split" in cli(*command, "--trials", 3).err
    assert "tfcnet-gfc" in cli("experiment", "nope").err
    assert "tfcnet-gfc" in cli("experiment").out
    assert list(tmp_path.iterdir()) == []
