"""Runs and bundles from earlier releases have to keep opening, and to keep giving the same embeddings.

tests/stored/<network>-<format> holds the text files of a run and of its bundle as that format wrote them, with the
weights' names and shapes. The values are drawn from the names, so no weights need be kept. Never edit a folder
there: add one for a new format.
"""

import json
import shutil
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import reid_fast
from reid_fast.core.files import read_record
from reid_fast.formats.bundle import FORMAT, MANIFEST, Manifest
from reid_fast.formats.run import WEIGHTS, Run
from tests.helpers import ROOT

each_release = pytest.mark.parametrize("stored", sorted((ROOT / "tests" / "stored").glob("*-?")), ids=lambda p: p.name)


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
    return reid_fast.load(folder, "cpu").embed([image, image], ["visible", "infrared"])


@each_release
def test_a_stored_run_gives_the_embeddings_that_it_gave(stored, tmp_path):
    np.testing.assert_allclose(embeddings(stored, tmp_path / "run"), np.loadtxt(stored / "embeddings.txt"), atol=1e-4)


@each_release
def test_a_stored_manifest_describes_the_same_network(stored):
    assert read_record(stored / MANIFEST, Manifest, FORMAT, "").model == Run.open(stored).recipe.model
