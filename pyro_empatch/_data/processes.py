"""The few collective operations that training and evaluation share."""

import os
from typing import Any

import torch
import torch.distributed as distributed

from .batches import Shard


def join_processes(enabled: bool, device: torch.device | None) -> Shard:
    """This process's shard. Under ``torchrun``, start the process group if nobody has."""
    if not enabled or not distributed.is_available():
        return Shard()
    if not distributed.is_initialized():
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return Shard()
        distributed.init_process_group("nccl" if device and device.type == "cuda" else "gloo")
    return Shard(distributed.get_rank(), distributed.get_world_size())


def from_each_process(item: Any, shard: Shard) -> list[Any]:
    """Every process's ``item``, in the order of the ranks."""
    items = [item] * shard.size
    if shard.size > 1:
        distributed.all_gather_object(items, item)
    return items


def shared_seed(shard: Shard) -> int:
    """A seed from the first process's global generator."""
    return from_each_process(int(torch.randint(2**31, ())), shard)[0]
