"""The few collective operations that the package needs. With one process each does nothing."""

import gc
from collections.abc import Sequence

import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def own_share[T](items: Sequence[T]) -> Sequence[T]:
    """This process's part of `items`. Unlike a prepared data loader, it repeats nothing to even the parts out."""
    return items[rank() :: world_size()]


def total(tensor: Tensor) -> Tensor:
    """The sum over all processes, on the CPU."""
    if world_size() > 1:
        tensor = reduce(tensor.to(PartialState().device).contiguous(), "sum")
    return tensor.cpu()


def mean(tensor: Tensor) -> Tensor:
    """The mean over all processes, on the tensor's device."""
    return reduce(tensor.contiguous(), "mean") if world_size() > 1 else tensor


def gathered[T](items: list[T]) -> list[T]:
    """The items of all processes, in the order of their ranks."""
    return gather_object(items) if world_size() > 1 else items


def from_main[T](value: T) -> T:
    """The main process's value. Solvers break ties differently, so all processes take one decomposition."""
    return broadcast_object_list([value])[0] if world_size() > 1 else value


def barrier() -> None:
    if world_size() > 1:
        PartialState().wait_for_everyone()


def shut_down() -> None:
    """Close the process group. A rank may abort at exit unless every `Trainer` is collected before that."""
    if dist.is_available() and dist.is_initialized():
        barrier()
        gc.collect()
        dist.destroy_process_group()
