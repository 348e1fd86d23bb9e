"""A copy of the training state, to go back to."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedRandom

import torch
from torch import Tensor

_IN_MEMORY = 2**24


class Backup:
    """Large states wait in an unnamed temporary file, so that they add nothing to peak memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._live = [tensor.detach() for tensor in tensors]
        dense = all(type(t) is Tensor and t.layout == torch.strided for t in self._live)
        self._large = dense and sum(t.numel() * t.element_size() for t in tensors) > _IN_MEMORY
        self._copies: list[Tensor] = []
        self._file: BufferedRandom | None = None

    @property
    def is_kept(self) -> bool:
        return bool(self._copies) or self._file is not None

    def keep(self) -> None:
        if not self._large:
            self._copies = [tensor.clone() for tensor in self._live]
            return
        try:  # Raw bytes over the last ones: torch.save would take several times as long.
            self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            file.seek(0)
            for tensor in self._live:
                file.write(_bytes_of(tensor.cpu().contiguous()))
            file.flush()
        except OSError:  # The disk is full.
            self._large = False
            self.adopt([tensor.clone() for tensor in self._live])

    def contents(self) -> list[Tensor]:
        if self._file is None:
            return self._copies
        self._file.seek(0)
        kept = [torch.empty(live.shape, dtype=live.dtype, device="cpu") for live in self._live]
        for tensor in kept:
            self._file.readinto(_bytes_of(tensor))
        return kept

    def adopt(self, tensors: list[Tensor]) -> None:
        self.close()
        self._copies = tensors

    def restore(self) -> None:
        for live, kept in zip(self._live, self.contents(), strict=False):
            live.copy_(kept)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # It tries once more to write what a full disk refused.
                self._file.close()
            self._file = None


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
