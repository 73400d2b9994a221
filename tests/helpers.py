import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from reid_fast.models.hff import HFF
from reid_fast.training.recipe import load_recipe
from reid_fast.training.run import WEIGHTS

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.toml"
SHARED = ROOT.parent / "shared" / "data"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_real_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data beside the checkout")


def tiny_recipe(*overrides):
    return load_recipe(TINY, overrides)


def lively_network(*overrides):
    """A tiny HFF in eval mode in which every weight and statistic reaches the output."""
    torch.manual_seed(0)
    network = HFF(tiny_recipe(*overrides).model)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if name.startswith("fusions") and parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.02))
        for _ in range(20):
            colors = torch.nn.functional.interpolate(255 * torch.rand(8, 3, 4, 2), network.config.size)
            network(colors, torch.arange(8) % 2)
    return network.eval()


def run_with(network, template, folder):
    """A copy of the run `template` that has this network's weights."""
    shutil.copytree(template, folder)
    save_file({name: t.contiguous() for name, t in network.state_dict().items()}, folder / WEIGHTS)
    return folder


def python(*arguments, cwd=ROOT, **variables):
    """Run Python in a new process that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
