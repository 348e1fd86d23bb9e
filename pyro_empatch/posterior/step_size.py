"""How far each of the user's optimiser's steps moves the whitening.

In whitened coordinates the ELBO's curvature is about 1, so a gradient is the error plus noise. The
best step is then a Kalman filter's: it is in proportion to the error that is left, and in inverse
proportion to the noise. The error is taken to fall as the steps add up, until gradients that agree
with each other show that it is larger. So a good start survives noisy minibatches, a large rate
does no harm, and an objective that changes is followed.

Moves and gradients are rows [2 or 2 + D, D]: the shift, the stretch, and any shear.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

PREFIX = "whitening_step_"
_KINDS = (slice(0, 1), slice(1, 2), slice(2, None))
"""The rows of the shift, of the stretch and of the shear."""
_MOST_REACH = (5.0, 3.0, 1.0)
"""The largest factor on the optimiser's step, for each kind."""
_RATES = (0.1, 0.01, 0.001)
"""The shares by which moving averages of several lengths follow the latest gradient."""
_SQUARES_RATES = [1 - (1 - rate) ** 2 for rate in _RATES]
_SURPRISAL = 10.0
"""Noise passes for a signal with a probability of at most e to minus this, in each check."""
_ALONE = 16.0
"""A single coordinate's squared z-score at which it starts to move without the others."""
_ERRORS = (0.04, 1.0)
"""The range of the error, in standard deviations. A start is trusted to the first."""
_MOMENTUM_SHARE = 0.25
"""With momentum, a step that is this long has the effect of a whole one on a noisy gradient."""
_SLOWER = 3.0
"""The error is taken to fall so many times more slowly than it would at a curvature of 1."""
_PATIENCE, _GROWTH, _LONGEST_RUN = 10, 0.15, 150
"""After so many steps of one sign, a shift's logarithm grows by so much with each further one."""
_USUAL_GRADIENT, _FORGETTING = 3.0, 0.2
"""A gradient's size near a posterior, and the share by which the level follows a smaller one."""
_FIRST_STEPS = 5
_LARGEST_GRADIENT, _TINY = 1e15, 1e-30


@dataclass(frozen=True)
class StepSizes:
    """The ``gradient`` since the last step, and what ``count`` earlier ones have shown.

    ``means`` and ``squares`` are their moving averages, the shortest first. ``runs`` has the signed
    number of steps for which each shift's has kept its sign, and ``log_level`` their least size so
    far. Each kind of move has the square of one of the ``errors``, and the optimiser's usual
    stride.
    """

    gradient: Tensor
    means: Tensor
    squares: Tensor
    runs: Tensor
    log_level: Tensor
    errors: Tensor
    strides: Tensor
    count: Tensor

    @classmethod
    def start(cls, like: Tensor, size: int, is_dense: bool) -> Self:
        shape, zeros = (2 + size if is_dense else 2, size), like.new_zeros
        errors = like.new_tensor([1, 1, 1 / size]) * _ERRORS[0] ** 2
        averages = zeros(len(_RATES), *shape), zeros(len(_RATES), *shape)
        return cls(zeros(shape), *averages, zeros(size), zeros(()), errors, zeros(3), zeros(()))

    @classmethod
    def of(cls, buffers: Mapping[str, Tensor]) -> Self:
        return cls(*(buffers[PREFIX + entry.name] for entry in fields(cls)))

    def tensors(self) -> dict[str, Tensor]:
        """As a module's buffers."""
        return {PREFIX + name: tensor for name, tensor in vars(self).items()}

    def note(self, gradient: Tensor) -> Tensor:
        """Add to the ``gradient``, and return it at the scale that the optimiser is to see.

        Adam would remember a far start's gradients for a thousand steps, and all but stop. So they
        are divided by their level. After the first steps that never rises, since Adam has to slow
        down where they do.
        """
        gradient = gradient.nan_to_num(0, 0, 0).clamp(-_LARGEST_GRADIENT, _LARGEST_GRADIENT)
        self.gradient.add_(gradient)
        return gradient / (self._at_least(gradient).exp() / _USUAL_GRADIENT).clamp_min(1)

    def _at_least(self, gradient: Tensor) -> Tensor:
        """The log level, which in the first steps is at least this gradient's."""
        return self.log_level.where(
            self.count >= _FIRST_STEPS, self.log_level.maximum(_log_size(gradient))
        )

    def after(self, moves: Tensor) -> tuple[Self, Tensor]:
        """The state after the optimiser has made these ``moves``, and the moves to make instead."""
        gradient, count = self.gradient, int(self.count) + 1

        def by_average(function: Callable[[float, int], float], rates: Sequence[float]) -> Tensor:
            return gradient.new_tensor([function(rate, count) for rate in rates]).view(-1, 1, 1)

        # The squares get the squared weights, so that one huge gradient has a z-score of only 1.
        means = self.means.lerp(gradient, by_average(_share_of_latest, _RATES))
        squares = self.squares.lerp(gradient**2, by_average(_share_of_latest, _SQUARES_RATES))
        lengths = by_average(_effective_length, _RATES)
        z_squared = means.square() / (squares + _TINY) * lengths
        errors, strides, reach = self.errors.clone(), self.strides.clone(), torch.ones_like(moves)
        size = moves.shape[1]
        for kind, rows in enumerate(_KINDS[: 3 if len(moves) > 2 and size > 1 else 2]):
            entries, unit = (size, 1.0) if kind < 2 else (size * (size - 1) / 2, 1 / size)
            stride = (moves[rows].square().sum() / entries).sqrt()
            strides[kind] = strides[kind].lerp(stride, _share_of_latest(_RATES[0], count))
            deviations = squares[0, rows].sqrt()
            # A few latents' gradients may have tails so heavy that a mean would be theirs alone.
            noise = (deviations.median() if kind < 2 else deviations.sum() / entries) + _TINY**0.5
            chance = 1 + 2 * math.sqrt(_SURPRISAL / entries) + 2 * _SURPRISAL / entries  # χ²'s tail
            signal = ((z_squared[:, rows].sum((1, 2)) / entries - chance) / lengths.flatten()).max()
            least, most = (bound**2 * unit for bound in _ERRORS)
            # A centre that is off has widths that are, and those have correlations that are.
            shown = signal * noise**2
            shown = shown.maximum(errors[kind - 1] * unit) if kind else shown
            error = errors[kind].maximum(shown).clamp(least, most)
            wanted = noise * error / (noise**2 + error)  # The Kalman gain times the gradient.
            wanted = wanted.maximum(signal * math.sqrt(unit))
            whole_stride = strides[kind] / _MOMENTUM_SHARE + _TINY
            reach[rows] = factor = (wanted / whole_stride).clamp_max(_MOST_REACH[kind])
            errors[kind] = error * (1 - (factor * whole_stride / noise).clamp_max(1) / _SLOWER)
        reach[:2] = reach[:2].maximum((z_squared[1, :2] / _ALONE - 1).clamp(0, 1))
        sign = gradient[0].sign()
        runs = (
            (self.runs + sign).where(sign * self.runs > 0, sign).clamp(-_LONGEST_RUN, _LONGEST_RUN)
        )
        reach[0] *= _growth(runs, reach[0] * moves[0], means[0, 0])
        level = self._at_least(gradient)
        level = level.lerp(_log_size(gradient), _FORGETTING).minimum(level)
        state = torch.zeros_like(gradient), means, squares, runs, level, errors, strides
        return type(self)(*state, self.count + 1), moves * reach


def _growth(runs: Tensor, shifts: Tensor, mean_gradient: Tensor) -> Tensor:
    """A factor on ``shifts`` that keep their sign, as in Rprop (Riedmiller and Braun, 1993).

    A start which is thousands of deviations off is then left in a hundred steps. No shift grows
    beyond a part of the distance that its gradient shows.
    """
    growth = (_GROWTH * (runs.abs() - _PATIENCE).clamp_min(0)).exp()
    room = _MOMENTUM_SHARE * mean_gradient.abs() / (shifts.abs() + _TINY)
    return growth.minimum(room.clamp_min(1))


def _log_size(gradient: Tensor) -> Tensor:
    return (gradient[:2].abs().max() + _TINY).log()


def _share_of_latest(rate: float, count: int) -> float:
    """The latest term's weight in a moving average that has had so many, without a bias to zero."""
    return rate / (1 - (1 - rate) ** count)


def _effective_length(rate: float, count: int) -> float:
    """The number of independent terms whose plain mean is as noisy as that average."""
    kept = (1 - rate) ** count
    return (2 - rate) / rate * (1 - kept) / (1 + kept)
