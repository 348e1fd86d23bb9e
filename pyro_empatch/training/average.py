"""Weight averaging: a running average of the iterates, as in SWA (Izmailov and others, 2018)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice

import torch
from torch import Tensor

from .._core.batches import open_batches
from .._core.foreign import foreach_lerp
from .._core.processes import shared_seed
from .._core.tensors import Data
from .._program.arguments import Model
from .._program.calling import with_targets
from ..prediction.kinds import resolve
from .rates import StepHooks
from .statistics import NORM_BATCHES, measure_norms, tracking_norms

_EVERY = 4


class WeightAverage:
    """A running average of every fourth step, in which step t counts as t².

    Seven eighths of it are the second half's, however long the run. ``values`` are one copy of the
    parameters, in at least single precision. They follow the parameters to another device.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self.steps = parameters, 0
        self.values = [weight.detach().to(_precise(weight), copy=True) for weight in parameters]

    @property
    def num_iterates(self) -> int:
        return self.steps // _EVERY

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        if self.steps % _EVERY == 0:
            weights = [w if w.itemsize >= 4 else w.float() for w in self._parameters]
            foreach_lerp(self._beside(weights), weights, 3 / (self.num_iterates + 2))

    @torch.no_grad()
    def blend(self, share: float) -> None:
        """Move the parameters this ``share`` of the way to their average."""
        if self.num_iterates and share:
            pairs = zip(self._parameters, self.values, strict=True)
            foreach_lerp(self._parameters, [mean.to(weight) for weight, mean in pairs], share)

    def load(self, steps: int, values: Sequence[Tensor]) -> None:
        if [value.shape for value in values] != [value.shape for value in self.values]:
            raise ValueError("The saved average is another network's. Build the pair as it was.")
        self.steps = steps
        for mean, value in zip(self.values, values, strict=True):
            mean.copy_(value)

    def _beside(self, weights: Sequence[Tensor]) -> list[Tensor]:
        for number, (weight, mean) in enumerate(zip(weights, self.values, strict=True)):
            if mean.device != weight.device or mean.dtype != weight.dtype:
                self.values[number] = mean.to(weight)
        return self.values


def _precise(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


@contextmanager
def averaging(
    model: Model, guide: Model, data: Data = None, *, batch_size: int = 128
) -> Iterator[None]:
    """Average the weights over the steps inside the block, and end it with that average.

    This is one part of ``Recipe``, for a loop at a constant rate whose length is not known. A
    lifted network is then given the fitted mean, as after ``fit``.

    :param data: training rows, as for ``fit``, on which BatchNorm's statistics are measured again.
    """
    fit = resolve(model, guide, to_change=True)
    if fit.module is None:
        raise TypeError("averaging needs a model that is lifted or is an nn.Module.")
    if layers := tracking_norms(fit.module):
        if data is None:
            raise ValueError(
                "The network has running statistics, which the averaged weights will not fit. "
                "Pass the training rows: averaging(model, guide, (x, y))."
            )
        arrange = with_targets(fit.lifted or model, fit.columns)
        batches = open_batches(data, arrange, batch_size, training=True, fewest_rows=2)
    # Pyro's guides have no parameters before their first step.
    average = cache(lambda: WeightAverage([p for p in fit.learned() if p.requires_grad]))
    with StepHooks(cache(fit.learned), lambda: average().step()).attached():
        yield
    average().blend(1.0)
    if layers and average().steps:
        measure_norms(fit, layers, islice(batches.epoch(0, shared_seed()), NORM_BATCHES))
    fit.write_mean()
    fit.mark_fitted()
