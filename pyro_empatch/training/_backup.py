"""A copy of the training state, to go back to."""

import tempfile
from collections.abc import Sequence
from typing import IO

import torch
from torch import Tensor

_IN_MEMORY = 2**24


class Backup:
    """Large states wait in an unnamed temporary file, so that they add nothing to peak memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._live = [tensor.detach() for tensor in tensors]
        self._large = sum(t.numel() * t.element_size() for t in tensors) > _IN_MEMORY
        self._copies: list[Tensor] = []
        self._file: IO[bytes] | None = None

    def keep(self) -> None:
        if not self._large:
            self._copies = [tensor.clone() for tensor in self._live]
            return
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            torch.save(self._live, file)
        except (OSError, RuntimeError):  # The disk is full, which torch reports as either.
            self._large = False
            self.adopt([tensor.clone() for tensor in self._live])
        else:
            self.close()
            self._file = file

    def contents(self) -> list[Tensor]:
        if self._file is None:
            return self._copies
        self._file.seek(0)
        return torch.load(self._file, map_location="cpu", weights_only=True)

    def adopt(self, tensors: list[Tensor]) -> None:
        self.close()
        self._copies = tensors

    def restore(self) -> None:
        for live, kept in zip(self._live, self.contents(), strict=False):
            live.copy_(kept)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
