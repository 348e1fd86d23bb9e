"""``Backup``: a copy of some tensors, to go back to."""

from collections.abc import Sequence

from torch import Tensor


class Backup:
    """Its ``copies`` are in the machine's memory, and not the accelerator's."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._live, self.copies = [tensor.detach() for tensor in tensors], list[Tensor]()

    def keep(self) -> None:
        if not self.copies:
            self.copies = [tensor.to("cpu", copy=True) for tensor in self._live]
            return
        for kept, live in zip(self.copies, self._live, strict=True):
            kept.copy_(live)

    def restore(self) -> None:
        for live, kept in zip(self._live, self.copies, strict=False):
            live.copy_(kept)
