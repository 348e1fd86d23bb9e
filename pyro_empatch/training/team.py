"""Keep the processes of one run in step."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from .._core.processes import Shard


class Team:
    """Keeps the processes of one run in step. With one process, every method does nothing."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard, self._device = shard, device
        self.leads = shard.rank == 0
        self._alone = shard.size == 1

    def start_alike(self, tensors: Iterable[Tensor], seed: int) -> None:
        """Take the first process's state, then let each draw its own components."""
        if not self._alone:
            for tensor in tensors:
                shared = tensor.detach().contiguous()
                distributed.broadcast(shared, 0)
                tensor.detach().copy_(shared)
            torch.manual_seed(seed + 1 + self.shard.rank)

    def wrap(self, objective: nn.Module) -> nn.Module:
        if self._alone:
            return objective
        # Networks may hold layers that they do not always run, such as auxiliary heads.
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        return nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)

    def holding_gradients(self, wrapped: nn.Module, hold: bool) -> AbstractContextManager[object]:
        parallel = nn.parallel.DistributedDataParallel
        return wrapped.no_sync() if hold and isinstance(wrapped, parallel) else nullcontext()

    def backward(self, loss: Tensor) -> None:
        try:
            loss.backward()
        except RuntimeError as error:
            if self._alone or "ready only once" not in str(error):
                raise
            raise RuntimeError(
                "Reentrant activation checkpointing cannot train on several processes. Pass "
                "use_reentrant=False to torch's checkpoint."
            ) from error

    def agree(self, statistics: Iterable[Tensor]) -> None:
        """Average running statistics, so that they reflect every process's data and draws."""
        for tensor in () if self._alone else statistics:
            if tensor.is_floating_point():
                distributed.all_reduce(tensor)
                tensor /= self.shard.size

    def wait(self) -> None:
        if not self._alone:
            distributed.barrier()
