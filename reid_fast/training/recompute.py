"""Activation checkpointing: a block keeps only its input, and runs again during the backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from reid_fast.models.devices import setting


@contextmanager
def recomputing(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Checkpoint these blocks in any forward pass inside this context. The gradients are the same as without.

    The blocks are not wrapped, so their weights keep their names.

    Args:
        blocks: None of them may hold another.
    """
    for block in blocks:
        contexts = partial(_contexts, block)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward  # uncovers the class's own


def _contexts(block: nn.Module) -> tuple[object, object]:
    """Those of the block's first run and of its second."""
    return nullcontext(), _scratch_buffers(block)


@contextmanager
def _scratch_buffers(block: nn.Module) -> Iterator[None]:
    """The second run updates copies of the running statistics, or BatchNorm and MDA would count the batch twice."""
    with ExitStack() as stack:
        for module in block.modules():
            for name, buffer in module.named_buffers(recurse=False):
                stack.enter_context(setting(module, name, buffer.clone()))
        yield
