"""The `cuda` back end against PyTorch's fastest ways to run the same network, in fp16.

The networks have their published sizes and random weights, on which speed does not depend. test_engines.py checks
the accuracy of trained ones.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from bench import peers
from bench.sharing import tuning_in_turn
from reid_fast.core.types import modality_codes
from reid_fast.formats.networks import CONFIGS
from reid_fast.models.devices import exact_float32
from reid_fast.models.registry import create_network, fold
from reid_fast.runtime.backends.cuda.runner import CudaRunner

pytestmark = pytest.mark.gpu
OURS = "**`cuda` back end**"


def blotches(count, size):
    """(B, 3, H, W) pictures that differ from each other in more than noise."""
    return F.interpolate(255 * torch.rand(count, 3, 8, 4), size)


@torch.no_grad()
def random_network(name):
    """No weight is zero, and its BatchNorms have seen pictures."""
    with torch.device("cuda"):
        network = create_network(CONFIGS[name], ["visible"]).cuda()
    for parameter in network.parameters():
        if not parameter.any():
            parameter.normal_(std=0.02)
    for _ in range(20):
        network(blotches(8, network.config.size).cuda(), torch.from_numpy(modality_codes(["visible"] * 8)).cuda())
    return network.eval()


@pytest.mark.parametrize("batch", [1, 8, 64])
@pytest.mark.parametrize("name", CONFIGS)
def test_speed(machine, name, batch, timer, record):
    """From uint8 images in host memory to embeddings in host memory."""
    torch.manual_seed(0)
    network = random_network(name)
    pixels = blotches(batch, network.config.size).permute(0, 2, 3, 1).byte().contiguous().numpy()
    codes = modality_codes(["visible"] * batch)
    with exact_float32():
        expected = peers.pytorch(network, "visible", "cuda")(pixels, codes)

    def checked(embed):
        assert (embed(pixels, codes) * expected).sum(axis=1).min() >= 0.999
        return partial(embed, pixels, codes)

    with peers.on_gpu(network, "visible") as theirs:
        with tuning_in_turn():  # cuDNN times its algorithms in the first call, and keeps the winners for every peer
            theirs["PyTorch eager"](pixels, codes)
        calls = {peer: checked(embed) for peer, embed in theirs.items()}
        folded = fold(network, "visible").to_fp16(except_stages=()).to(memory_format=torch.channels_last)
        calls[OURS] = checked(CudaRunner(folded, network.config.size, batch).run)
        machine.wait_until_alone()
        times = timer.race(calls)
    speed_up = min(times[peer]["ms"] for peer in theirs) / times[OURS]["ms"]
    record("GPU speed", {"Network, batch": f"{name}, {batch}", **times, "Speed-up": f"{speed_up:.2f}"})
