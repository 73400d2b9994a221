import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from reid_fast.core.types import MODALITIES
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.formats.run import WEIGHTS
from reid_fast.models.registry import create_network

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.toml"
RECIPES = {"hff": TINY, **{name: ROOT / "tests" / f"tiny_{name}.toml" for name in ("tfcnet", "edge")}}
STORED_BUNDLES = ROOT / "tests" / "stored" / "bundles"
SHARED = ROOT.parent / "shared" / "data"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

each_network = pytest.mark.parametrize("network", RECIPES)
needs_real_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data beside the checkout")


def tiny_recipe(*overrides, network="hff"):
    return load_recipe(RECIPES[network], overrides)


def lively_network(*overrides, network="hff"):
    """A tiny network in eval mode in which every weight and statistic reaches the output."""
    torch.manual_seed(0)
    network = create_network(tiny_recipe(*overrides, network=network).model, MODALITIES)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if ("fusions" in name or "transformers" in name) and parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.02))
        for _ in range(20):
            colors = torch.nn.functional.interpolate(255 * torch.rand(8, 3, 4, 2), network.config.size)
            network(colors, torch.arange(8) % 2)
    return network.eval()


def batch(size, count=4):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8, generator=generator), torch.arange(count) % 2


def planar(images):
    return images.permute(0, 3, 1, 2).float()


def unpack_bundle(name, folder):
    """The stored bundle's folder, and its recorded embeddings."""
    with tarfile.open(STORED_BUNDLES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "bundle", np.loadtxt(folder / "embeddings.txt")


def run_with(network, template, folder):
    """A copy of the run `template` that has this network's weights."""
    shutil.copytree(template, folder)
    save_file({name: t.contiguous() for name, t in network.state_dict().items()}, folder / WEIGHTS)
    return folder


def environment(**variables):
    """For a new process that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | variables


def python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, check=False)


def through_rtx(*graphs):
    pytest.importorskip("tensorrt_rtx")
    result = python("-m", "tests.build_with_rtx", *graphs)
    assert result.returncode == 0, result.stderr
    return [int(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("built")]
