"""Refuse an allocation that cannot fit, before it is made."""

import os
from pathlib import Path

import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def _capacity(device: torch.device | None) -> float:
    if device is not None and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    try:
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return float("inf")
    try:
        return min(capacity, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):
        return capacity


def require_memory(size: float, what: str, fix: str, device: torch.device | None = None) -> None:
    """Raise ``MemoryError`` if ``size`` bytes exceed the memory of ``device``."""
    capacity = _capacity(device)
    if size > capacity:
        raise MemoryError(
            f"{what} would need {size / 2**30:,.1f} GiB, and there are "
            f"{capacity / 2**30:,.1f} GiB of memory. {fix}"
        )
