"""Launches, bytes and operations of the published networks and the edge one, counted from their traces."""

import operator

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from bench.peers import Stock
from reid_fast.formats.networks import CONFIGS
from reid_fast.kernels import mda, nca, norm, resize
from reid_fast.models.operations import PLAIN, Operations
from reid_fast.models.registry import create_network, fold
from reid_fast.runtime.backends.cuda import fusion

aten = torch.ops.aten
KERNELS = Operations(
    nca.nca_fused, mda.mda_fused, resize.resize_concat_fused, resize.resize_add_fused, unit_stripes=norm.unit_stripes_op
)
# Dense int8 operations a second on the GPU alone, and bytes a second, as NVIDIA gives them outside "Super" mode.
JETSONS = {"Orin Nano 8 GB": (20e12, 68e9), "Orin NX 16 GB": (30e12, 102e9)}
SHARE_OF_ARITHMETIC, SHARE_OF_BANDWIDTH, SECONDS_A_LAUNCH = 0.25, 0.6, 8e-6


class Counter(fx.Interpreter):
    """An operation that makes or changes a tensor is a launch, which reads its inputs and writes its outputs once.

    PyTorch adds a convolution's bias in a second launch. A linear layer on scattered tokens also copies them first.
    """

    launches = size = 0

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
        self.size += sum(x.nbytes for x in (*inputs, *outputs, *passes, *passes))
        return result


def count(module, inputs):
    counter = Counter(module if isinstance(module, fx.GraphModule) else make_fx(module, pre_dispatch=True)(*inputs))
    counter.run(*inputs)
    return counter.launches, counter.size


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_counts(name, record):
    """Fused, every group is taken as one launch: on a GPU, that is so where its kernel wins the timing."""
    with torch.device("meta"):
        network = create_network(CONFIGS[name], ["visible"]).eval()
        inputs = {
            b: (torch.empty(b, *network.config.size, 3, dtype=torch.uint8), torch.empty(b, dtype=torch.int32))
            for b in (1, 64)
        }
    plain, folded = fold(network, "visible", PLAIN), fold(network, "visible", KERNELS).to_fp16(())
    folded.to(memory_format=torch.channels_last)
    forms = {
        "As written": lambda _: Stock(network, "visible").half().to(memory_format=torch.channels_last),
        "Folded, with the papers' kernels": lambda _: folded,
        "Fused": lambda example: fusion.fuse(folded, example, lambda *_: "library"),
    }
    counts = {}
    for form, make in forms.items():
        (launches, one), (many_launches, many) = counts[form] = [count(make(x), x) for x in inputs.values()]
        row = {"Network": name, "Form": form, "Launches at batch 1": launches, "At batch 64": many_launches}
        record("Counts", row | {"MB at batch 1": round(one / 1e6), "MB at batch 64": round(many / 1e6)})
    assert counts["Fused"][0] < counts["Folded, with the papers' kernels"][0] < counts["As written"][0]

    with FlopCounterMode(display=False) as flops:
        plain(*inputs[1])
    (launches, one), (_, many) = ((launches, size / 2) for launches, size in counts["Fused"])  # int8 halves the bytes
    operations, per_crop = flops.get_total_flops(), (many - one) / 63
    row = {
        "Network": name,
        "G operations a crop": f"{operations / 1e9:.2f}",
        "MB a call": f"{(one - per_crop) / 1e6:.1f}",
    }
    row["MB a crop"] = f"{per_crop / 1e6:.1f}"
    for device, (peak, bandwidth) in JETSONS.items():
        work = [
            max(
                b * operations / peak / SHARE_OF_ARITHMETIC, (one + (b - 1) * per_crop) / bandwidth / SHARE_OF_BANDWIDTH
            )
            for b in (1, 20)
        ]
        row[f"{device}, ms for 1 and 20 crops"] = " and ".join(
            f"{1e3 * (s + launches * SECONDS_A_LAUNCH):.3g}" for s in work
        )
    record("Jetson estimate", row)
