"""The Poisson bootstrap: each component's weight on each row, computed from a seed."""

import functools
import math

import torch
from torch import Tensor

_ORDERS = 4096
_POISSON_CDF = [sum(1 / math.factorial(i) for i in range(n + 1)) / math.e for n in range(12)]


def _hash(key: Tensor) -> Tensor:
    """Steele, Lea and Flood's SplitMix64 finaliser, in wrapping 64-bit arithmetic."""
    for shift, multiplier in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        key = (key ^ ((key >> shift) & ((1 << (64 - shift)) - 1))) * multiplier
    return key


@functools.lru_cache(maxsize=8)
def _tables(seed: int, num_components: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Random orders of the components, and the Poisson distribution function."""
    generator = torch.Generator().manual_seed(seed)
    orders = torch.rand(_ORDERS, num_components, generator=generator, device="cpu").argsort(1)
    return orders.to(device), torch.tensor(_POISSON_CDF, dtype=torch.float32, device=device)


def row_weights(seed: int, num_components: int, component: Tensor, rows: Tensor) -> Tensor:
    """The weight that ``component`` gives to row number ``rows``; the two broadcast.

    A row's K weights come one from each K-th of the Poisson distribution, in a random order.
    So each row counts about equally in the mixture, and is out of bag for 37% of the components.
    """
    key = _hash(rows.to(component.device, torch.long) + (seed << 32))
    orders, edges = _tables(seed, num_components, component.device)
    stratum = orders[key % _ORDERS, component]
    within = (_hash(key + component) % 2**24).float() / 2**24
    return torch.bucketize((stratum + within) / num_components, edges)
