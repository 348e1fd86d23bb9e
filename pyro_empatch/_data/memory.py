"""Refuse an allocation that cannot fit, before it is made."""

import os
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")
_CONTAINER_LIMITS = (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes")


def _capacity(device: torch.device | None) -> float:
    if device is not None and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    try:
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return float("inf")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            capacity = min(capacity, int(path.read_text()))
    return capacity


def require_memory(size: float, what: str, fix: str, device: torch.device | None = None) -> None:
    """Raise ``MemoryError`` if ``size`` bytes exceed the memory of ``device``."""
    capacity = _capacity(device)
    if size > capacity:
        raise MemoryError(
            f"{what} would need {size / 2**30:,.1f} GiB, and there are "
            f"{capacity / 2**30:,.1f} GiB of memory. {fix}"
        )
