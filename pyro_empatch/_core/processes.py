"""What threads and processes share: random generators, and a few collective operations."""

import os
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import TypedDict, TypeVar

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from .foreign import mps_generator

GLOBAL_STATE = threading.RLock()
"""Held while using what all threads share: torch's generators, and Pyro's handlers and store."""


@dataclass(frozen=True)
class Shard:
    """This process's place among those that share the data."""

    rank: int = 0
    size: int = 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with GLOBAL_STATE:
        kept = {generator: generator.get_state() for generator in generators().values()}
        try:
            for generator in kept:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in kept.items():
                generator.set_state(state)


def generators() -> dict[str, torch.Generator]:
    """Torch's global generator on each device that may be in use."""
    by_device = {"cpu": torch.default_generator}
    if torch.cuda.is_initialized():
        by_device |= {
            f"cuda:{i}": generator for i, generator in enumerate(torch.cuda.default_generators)
        }
    if torch.backends.mps.is_available():
        by_device["mps"] = mps_generator()
    return by_device


T = TypeVar("T")


def join_processes(enabled: bool, device: torch.device | None) -> Shard:
    """This process's shard. Under ``torchrun``, start the process group if nobody has."""
    if not enabled or not distributed.is_available():
        return Shard()
    if not distributed.is_initialized():
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return Shard()
        on_cuda = device is not None and device.type == "cuda"
        if on_cuda:  # NCCL runs its collectives on the current device.
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if on_cuda else "gloo")
    return Shard(distributed.get_rank(), distributed.get_world_size())


def is_shared() -> bool:
    """Whether other processes may be training the same parameters."""
    return distributed.is_available() and distributed.is_initialized()


def all_gather(item: T, shard: Shard) -> list[T]:
    """Every process's ``item``, in the order of the ranks."""
    items = [item] * shard.size
    if shard.size > 1:
        distributed.all_gather_object(items, item)
    return items


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values."""
    for tensor in tensors:
        shared = tensor.detach().contiguous()
        distributed.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def all_reduce_mean(tensors: Iterable[Tensor], shard: Shard) -> None:
    """Replace each floating-point tensor by its mean over the processes."""
    if shard.size == 1:
        return
    for tensor in tensors:
        if tensor.is_floating_point():
            distributed.all_reduce(tensor)
            tensor /= shard.size


def wait_for_processes(shard: Shard) -> None:
    if shard.size > 1:
        distributed.barrier()


def shared_seed(shard: Shard = Shard()) -> int:
    """A seed from the first process's global generator."""
    with GLOBAL_STATE:
        seed = int(torch.randint(2**31, (), device="cpu"))
    return all_gather(seed, shard)[0]


Seed = int | torch.Generator


def seed_from(seed: Seed) -> int:
    """The number itself, or the generator's next."""
    if isinstance(seed, torch.Generator):
        return int(torch.randint(2**31, (), generator=seed, device=seed.device))
    if not isinstance(seed, Integral):
        raise TypeError(f"seed must be a whole number or a torch.Generator, not {seed!r}.")
    return int(seed)


class RandomState(TypedDict):
    torch: Tensor
    devices: dict[str, Tensor]
    python: tuple[object, ...]
    numpy: dict[str, object]
    loader: Tensor | None


def random_state(generator: torch.Generator | None) -> RandomState:
    """Every generator that shuffling, drawing or augmentation is likely to use."""
    return {
        "torch": torch.get_rng_state(),
        "devices": {name: source.get_state() for name, source in generators().items()},
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "loader": None if generator is None else generator.get_state(),
    }


def set_random_state(state: RandomState, generator: torch.Generator | None) -> None:
    torch.set_rng_state(state["torch"])
    for name, source in generators().items():
        if name in state.get("devices", ()):
            source.set_state(state["devices"][name])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if generator is not None and state["loader"] is not None:
        generator.set_state(state["loader"])


@contextmanager
def randomness_kept(generator: torch.Generator | None, seed: int | None = None) -> Iterator[None]:
    """Restore every generator after the block. With a ``seed``, it draws the same each time."""
    state = random_state(generator)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            if generator is not None:
                generator.manual_seed(seed)
        with nullcontext() if seed is None else seeded(seed):
            yield
    finally:
        set_random_state(state, generator)
