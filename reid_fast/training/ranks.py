"""Training as one of torchrun's processes. With a single process, everything here does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from reid_fast.models.devices import best_device

Result = TypeVar("Result")

_TIMEOUT = timedelta(hours=2)  # the others wait while the first process validates, saves and scores


@contextmanager
def joined() -> Iterator[None]:
    """Join the other processes, if torchrun started this one."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    if best_device().type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if best_device().type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield
    dist.barrier()
    dist.destroy_process_group()


def count() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def leads() -> bool:
    """Whether this is the first process, which alone writes and reports."""
    return rank() == 0


def synchronised(module: nn.Module) -> nn.Module:
    """The `module`, with its gradients averaged over the processes."""
    # A stream whose modality is missing from one process's share gets no gradient there.
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True) if count() > 1 else module


def own_pairs(rows: NDArray[Any]) -> NDArray[Any]:
    """This process's share of a paired batch. Pairs are dealt in turn, so each share mixes the identities."""
    return rows.reshape(2, -1)[:, rank() :: count()].ravel()


def whole_batch(own: Tensor) -> Tensor:
    """Every process's features in the batch's order, so that mining sees them all."""
    return _Gather.apply(own) if count() > 1 else own


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        shares = [own.new_empty(own.shape) for _ in range(count())]
        dist.all_gather(shares, own.contiguous())
        return torch.stack(shares, dim=1).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        """Each process keeps its own rows. The factor undoes the averaging of weight gradients, which need a sum."""
        return count() * gradient[rank() :: count()]


def all_equal(value: object) -> bool:
    """Whether every process gives the same `value`."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return all(other == value for other in values)


def from_leader(compute: Callable[[], Result]) -> Result:
    """What `compute` gives in the first process, which alone calls it."""
    results = [compute() if leads() else None]
    if count() > 1:
        dist.broadcast_object_list(results)
    return cast(Result, results[0])


def mean(value: Tensor) -> Tensor:
    """The mean of `value` over the processes."""
    if count() > 1:
        dist.all_reduce(value)
    return value / count()
