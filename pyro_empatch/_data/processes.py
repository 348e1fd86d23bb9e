"""What threads and processes share: random generators, and a few collective operations."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as distributed

from .batches import Shard

GLOBAL_STATE = threading.RLock()
"""Held while using what all threads share: torch's generators, and Pyro's handlers and store."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with GLOBAL_STATE, torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed(seed)
        yield


T = TypeVar("T")


def join_processes(enabled: bool, device: torch.device | None) -> Shard:
    """This process's shard. Under ``torchrun``, start the process group if nobody has."""
    if not enabled or not distributed.is_available():
        return Shard()
    if not distributed.is_initialized():
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return Shard()
        distributed.init_process_group("nccl" if device and device.type == "cuda" else "gloo")
    return Shard(distributed.get_rank(), distributed.get_world_size())


def from_each_process(item: T, shard: Shard) -> list[T]:
    """Every process's ``item``, in the order of the ranks."""
    items = [item] * shard.size
    if shard.size > 1:
        distributed.all_gather_object(items, item)
    return items


def shared_seed(shard: Shard = Shard()) -> int:
    """A seed from the first process's global generator."""
    with GLOBAL_STATE:
        seed = int(torch.randint(2**31, ()))
    return from_each_process(seed, shard)[0]
