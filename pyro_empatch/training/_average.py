"""A running average of the weights, for ``fit`` and for any other training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._data import Data, open_batches, shared_seed
from .._fits import mark_fitted, resolve
from .._foreign import TrackingNorm, lerp_each
from .._model import Model, placement_of, with_targets
from .._network import remeasure
from ._elbo import elbo_terms

NORM_BATCHES = 16
"""As many batches as BatchNorm's usual momentum remembers."""
_EVERY = 4


class Average:
    """Of every fourth step, where step t counts as t². Seven eighths are then the second half's.

    So it needs no knowledge of the run's length. ``values`` are one copy of the parameters, in at
    least single precision.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._live, self.steps = [each.detach() for each in parameters], 0
        self.values = [
            each.to(torch.promote_types(each.dtype, torch.float32), copy=True)
            for each in self._live
        ]

    @property
    def has_begun(self) -> bool:
        return self.steps >= _EVERY

    def step(self) -> None:
        self.steps += 1
        if self.steps % _EVERY == 0:
            live = [each.to(own.dtype) for each, own in zip(self._live, self.values, strict=True)]
            lerp_each(self.values, live, 3 / (self.steps // _EVERY + 2))

    def blend(self, share: float) -> None:
        """Move the parameters this ``share`` of the way to their average."""
        if self.has_begun and share:
            ends = [own.to(each.dtype) for each, own in zip(self._live, self.values, strict=True)]
            lerp_each(self._live, ends, share)


def tracking_norms(module: nn.Module | None) -> list[TrackingNorm]:
    """The layers that are gathering running statistics."""
    layers = () if module is None else module.modules()
    return [
        m for m in layers if isinstance(m, TrackingNorm) and m.track_running_stats and m.training
    ]


@contextmanager
def averaging(
    model: Model, guide: Model, data: Data = None, *, batch_size: int = 128
) -> Iterator[None]:
    """Average the weights over the steps inside the block, and end it with that average.

    It serves ``SVI`` and any loop with a torch optimiser, at a constant rate. A lifted network is
    then given the fitted mean, as after ``fit``.

    :param data: training rows, as for ``fit``, on which BatchNorm's statistics are measured again.
    """
    fit = resolve(model, guide)
    if fit.module is None:
        raise TypeError("averaging needs a model that is lifted or is an nn.Module.")
    layers, batches = tracking_norms(fit.module), None
    if layers:
        if data is None:
            raise ValueError(
                "The network has running statistics, which the averaged weights will not fit. "
                "Pass the training rows: averaging(model, guide, (x, y))."
            )
        arrange = with_targets(fit.lifted or model, fit.columns)
        batches = open_batches(data, arrange, batch_size, training=True, fewest_rows=2)
    averages: dict[Tensor, Average] = {}
    learned = cache(fit.learned)  # Pyro's guides have no parameters before their first step.

    def after_step(optimizer: Optimizer, *_: object) -> None:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if parameter in learned():
                if parameter not in averages:
                    averages[parameter] = Average([parameter])
                averages[parameter].step()

    with register_optimizer_step_post_hook(after_step):
        yield
    for average in averages.values():
        average.blend(1.0)
    if batches is not None and averages:
        place, some = (
            placement_of(fit.module),
            islice(batches.epoch(0, shared_seed()), NORM_BATCHES),
        )
        run = partial(elbo_terms, model, guide, num_rows=1, resampling=None, rows=None)
        with torch.enable_grad():  # Only a pass that could train moves the statistics.
            remeasure(layers, ((batch.size, partial(run, place(batch.args))) for batch in some))
    fit.write_mean()
    mark_fitted(model, guide)
