"""A loss in place of a likelihood."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.distributions import per_row
from .._core.foreign import is_traced
from .._core.processes import randomness_kept
from .._core.targets import Targets, Weighted, leading, split_weights
from .._core.tensors import Data, count_rows, is_readable, map_tensors, tensors_in
from .likelihood import Likelihood


class _Habits(NamedTuple):
    """Whether a loss needs its targets in the output's shape, and whether it ``sums`` the rows."""

    reshapes: bool = False
    sums: bool = False


class Loss(Likelihood):
    """Train on ``function(output, y)``: a mean or a sum over the batch, or a loss for each row.

    Without a function, the network is given the targets, as ``labels`` if its inputs are a mapping
    or it is from Hugging Face, and its own ``loss`` is used. ``predict`` gives the mean and the
    variance of the outputs, and ``evaluate`` the draws' mean loss as ``nll``.
    """

    name = "loss"

    def __init__(self, function: Callable[[Data, Data], Tensor] | None = None) -> None:
        super().__init__()
        self.function, self._may_miss = function, False
        self._habits: _Habits | None = None

    def inputs(self, x: Data, y: Data) -> Data:
        if self.function is not None or y is None:
            return x
        y = y.targets if isinstance(y, Weighted) else y
        if isinstance(x, Mapping):
            return {**x, "labels": y}
        return (*x, y) if type(x) in (tuple, list) else (x, y)

    def tensor_of(self, output: Data) -> Data:
        return output

    def forward(self, output: Data) -> Distribution:
        self.notice(output)
        named = output.get("logits") if isinstance(output, Mapping) else None
        tensors = tensors_in((named, getattr(output, "logits", output)))
        return Outputs(next((tensor for tensor in tensors if tensor.dim()), None), output)

    def check_targets(self, y: Data, distribution: Distribution) -> None:
        """Accept any targets, since only the loss knows what it takes, and note any NaN."""
        self._may_miss |= any(t.is_floating_point() and t.isnan().any() for t in tensors_in(y))

    def targets(self, y: Data, distribution: Distribution) -> Targets:
        y, weights = split_weights(y, count_rows(y))
        floats = isinstance(y, Tensor) and y.is_floating_point()
        if not (floats and (self._may_miss or is_readable(y)) and y.isnan().any()):
            return Targets(y, None, weights)
        return Targets(y, ~y.isnan().reshape(len(y), -1).all(1), weights)

    def log_likelihood(self, distribution: Distribution, targets: Targets) -> Tensor:
        assert isinstance(distribution, Outputs)
        output, y, seen = distribution.output, targets.values, targets.seen
        if seen is None:
            return -targets.counted(self._losses(output, y, targets.weights is not None))
        if not seen.any():
            return 0 * per_row(distribution.mean)
        output = map_tensors(lambda t: t[seen] if t.shape[:1] == seen.shape else t, output)
        losses = self._losses(output, y := y[seen], targets.weights is not None)
        if losses.isnan().any() and isinstance(output, Tensor) and output.shape == y.shape:
            fixed, missing = output.detach(), y.isnan()  # These entries then have no gradient.
            pair = fixed.where(missing, output), fixed.where(missing, y)
            losses = self._losses(*pair, targets.weights is not None)
        if losses.isnan().any() and not any(t.isnan().any() for t in tensors_in(distribution.mean)):
            raise ValueError(
                "Some targets are NaN, and the loss cannot leave them out. Make it skip them, or "
                "drop those rows."
            )
        return -targets.counted(losses.new_zeros(len(seen)).masked_scatter(seen, losses))

    def _losses(self, output: Data, y: Data, weighted: bool) -> Tensor:
        """One loss for each row."""
        rows, habits, loss = count_rows(y), _Habits(), output
        if self.function is None:
            loss = (
                output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", loss)
            )
            loss = loss[0] if isinstance(loss, tuple) else loss
        else:
            if isinstance(output, Tensor) and isinstance(y, Tensor) and output.shape[:1] == (rows,):
                if self._habits is None and not is_traced():
                    with randomness_kept(None):
                        self._habits = _habits_of(self.function, output, y)
                habits = self._habits or habits
            loss = self.function(output, y.reshape(output.shape) if habits.reshapes else y)
        if not isinstance(loss, Tensor) or loss.shape[:1] not in ((), (rows,)):
            raise TypeError(
                f"The loss must be one number, or have the {rows} rows first, but it is "
                f"{loss!r:.80}."
            )
        if loss.dim():
            return per_row(loss)
        if weighted:
            raise ValueError("Row weights need a loss for each row, as with reduction='none'.")
        return (loss / rows if habits.sums else loss).expand(rows)

    def fingerprint(self, output: Tensor) -> list[float]:
        assert self.function is not None
        try:
            return [float(self.function(output, output.flip(0).square() * 3 % 1 * 2).mean())]
        except (RuntimeError, IndexError):  # It takes labels.
            return [float(self.function(output, torch.zeros_like(output[:, 0]).long()).mean())]


class Outputs(dist.TorchDistribution):
    """All the mass on a network's main output, with the whole ``output`` for its loss."""

    arg_constraints: ClassVar[dict[str, dist.constraints.Constraint]] = {}

    def __init__(self, main: Tensor | None, output: Data) -> None:
        self._main, self.output = main, output
        shape = torch.Size([1]) if main is None else main.shape
        super().__init__(shape[:1], shape[1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        if self._main is None:
            raise TypeError("The network returned only a loss, so there is nothing to predict.")
        return self._main

    @property
    def variance(self) -> Tensor:
        return torch.zeros_like(self.mean)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.mean.detach().expand(*sample_shape, *self.mean.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        raise TypeError("A loss defines no density. Use a likelihood, or evaluate the loss.")


def _habits_of(function: Callable[[Data, Data], Tensor], output: Tensor, y: Tensor) -> _Habits:
    """How the loss treats four made-up rows that are shaped like these."""
    made = torch.linspace(0.2, 0.8, 4 * output[0].numel(), dtype=output.dtype, device=output.device)
    made = made.view(4, *output.shape[1:])
    wanted = leading(torch.arange(4, device=y.device) // 2, y).expand(4, *y.shape[1:]).to(y.dtype)

    def total(output: Tensor, y: Tensor) -> float:
        with suppress(Exception), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return float(function(output, y.contiguous()).mean())
        return math.nan

    given, reshapes = total(made, wanted), False
    if made.shape != wanted.shape and made.squeeze().shape == wanted.squeeze().shape:
        # Broadcasting meets each output with every target, so that their order is of no account.
        unpaired = math.isnan(given) or math.isclose(
            given, total(made, wanted.flip(0)), rel_tol=1e-5
        )
        if reshapes := unpaired and math.isfinite(total(made, wanted.reshape(made.shape))):
            wanted = wanted.reshape(made.shape)
    once, twice = total(made, wanted), total(torch.cat([made] * 2), torch.cat([wanted] * 2))
    return _Habits(reshapes, once != 0 and math.isclose(twice, 2 * once, rel_tol=1e-4))
