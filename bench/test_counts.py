"""Launches, bytes and operations of the published networks and the edge one, counted from their traces."""

import operator
from typing import NamedTuple

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from bench.peers import Stock
from reid_fast.formats.networks import CONFIGS
from reid_fast.kernels import decouple, nca, norm, resize
from reid_fast.models.operations import PLAIN, Operations
from reid_fast.models.registry import create_network, fold
from reid_fast.runtime.backends.cuda import fusion

aten = torch.ops.aten
KERNELS = Operations(
    nca.nca_fused,
    decouple.decouple_fused,
    resize.resize_concat_fused,
    resize.resize_add_fused,
    unit_stripes=norm.unit_stripes_op,
)
# Dense int8 operations a second on the GPU alone, and bytes a second, as NVIDIA gives them outside "Super" mode.
JETSONS = {"Orin Nano 8 GB": (20e12, 68e9), "Orin NX 16 GB": (30e12, 102e9)}
SHARE_OF_ARITHMETIC, SHARE_OF_BANDWIDTH, SECONDS_A_LAUNCH = 0.25, 0.6, 8e-6
LARGE_BATCH = 64


class Counter(fx.Interpreter):
    """An operation that makes or changes a tensor is a launch, which reads its inputs and writes its outputs once.

    PyTorch adds a convolution's bias in a second launch. A linear layer on scattered tokens also copies them first.
    """

    launches = bytes_moved = 0

    def run_node(self, node):
        result = super().run_node(node)
        if node.op != "call_function" or node.target is operator.getitem:
            return result
        arguments = self.fetch_args_kwargs_from_env(node)[0]
        inputs, outputs = ([x for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in (arguments, result))
        is_view = inputs and all(x.untyped_storage() is inputs[0].untyped_storage() for x in outputs)
        if is_view and not node.target._schema.is_mutable:
            return result
        passes = []  # further launches, by the tensor that each reads and writes
        if node.target == aten.conv2d.default and len(inputs) == 3:
            passes = [result]
        elif node.target == aten.linear.default and inputs[0].dim() == 3 and not inputs[0].is_contiguous():
            passes = [inputs[0], *[result] * (len(inputs) == 3)]
        elif node.target == torch.ops.reid_fast.unit_stripes.default:
            passes = [result] * 3
        elif node.target == torch.ops.reid_fast.nca.default:
            passes = [outputs[1]]
        self.launches += 1 + len(passes)
        self.bytes_moved += sum(x.nbytes for x in (*inputs, *outputs, *passes, *passes))
        return result


class Counts(NamedTuple):
    launches: int
    bytes_moved: int


def count(module, inputs):
    counter = Counter(module if isinstance(module, fx.GraphModule) else make_fx(module, pre_dispatch=True)(*inputs))
    counter.run(*inputs)
    return Counts(counter.launches, counter.bytes_moved)


def example(network, batch):
    """Images and modality codes that have shapes but no values."""
    images = torch.empty(batch, *network.config.size, 3, dtype=torch.uint8, device="meta")
    return images, torch.empty(batch, dtype=torch.int32, device="meta")


def jetson_estimate(operations_a_crop, one, many):
    """A row of the table, from the fused network's `Counts` in fp16 at batch 1 and at `LARGE_BATCH`.

    It is for int8, which halves the bytes. The slower of arithmetic and memory sets the time, and launches add to it.
    """
    bytes_a_crop = (many.bytes_moved - one.bytes_moved) / (LARGE_BATCH - 1) / 2
    bytes_a_call = one.bytes_moved / 2 - bytes_a_crop  # the weights
    row = {
        "G operations a crop": f"{operations_a_crop / 1e9:.2f}",
        "MB a call": f"{bytes_a_call / 1e6:.1f}",
        "MB a crop": f"{bytes_a_crop / 1e6:.1f}",
    }
    for device, (peak, bandwidth) in JETSONS.items():
        milliseconds = []
        for crops in (1, 20):
            arithmetic = crops * operations_a_crop / (peak * SHARE_OF_ARITHMETIC)
            memory = (bytes_a_call + crops * bytes_a_crop) / (bandwidth * SHARE_OF_BANDWIDTH)
            milliseconds.append(1e3 * (max(arithmetic, memory) + one.launches * SECONDS_A_LAUNCH))
        row[f"{device}, ms for 1 and 20 crops"] = " and ".join(f"{each:.3g}" for each in milliseconds)
    return row


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_counts(name, record):
    """Each fused group counts as one launch. On a GPU, that is so where its kernel wins the timing."""
    with torch.device("meta"):
        network = create_network(CONFIGS[name], ["visible"]).eval()
    plain, folded = fold(network, "visible", PLAIN), fold(network, "visible", KERNELS).to_fp16(())
    folded.to(memory_format=torch.channels_last)
    forms = {
        "As written": lambda _: Stock(network, "visible").half().to(memory_format=torch.channels_last),
        "Folded, with the papers' kernels": lambda _: folded,
        "Fused": lambda inputs: fusion.fuse(folded, inputs, lambda *_: "library"),
    }
    counts = {}
    for form, module_for in forms.items():
        one, many = (
            count(module_for(inputs), inputs) for inputs in (example(network, 1), example(network, LARGE_BATCH))
        )
        counts[form] = one, many
        row = {
            "Network": name,
            "Form": form,
            "Launches at batch 1": one.launches,
            f"At batch {LARGE_BATCH}": many.launches,
            "MB at batch 1": round(one.bytes_moved / 1e6),
            f"MB at batch {LARGE_BATCH}": round(many.bytes_moved / 1e6),
        }
        record("Counts", row)
    as_written, with_kernels, fused = (one.launches for one, _ in counts.values())
    assert fused < with_kernels < as_written

    with FlopCounterMode(display=False) as flops:
        plain(*example(network, 1))
    record("Jetson estimate", {"Network": name} | jetson_estimate(flops.get_total_flops(), *counts["Fused"]))
