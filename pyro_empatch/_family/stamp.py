"""Tell whether tensors have been trained since something was derived from them."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Stamp:
    """A few entries from across each tensor. Moving or casting the tensors is no change."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._entries = [
            each.detach().take(torch.arange(0, size, size // 61 + 1, device=each.device))
            for each in tensors
            if (size := each.numel())
        ]

    def matches(self, tensors: Iterable[Tensor]) -> bool:
        now = Stamp(tensors)._entries
        pairs = zip(self._entries, now, strict=True)
        return len(now) == len(self._entries) and all(torch.equal(a.to(b), b) for a, b in pairs)
