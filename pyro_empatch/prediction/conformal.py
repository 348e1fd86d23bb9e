"""Sets and intervals whose coverage is guaranteed, by split conformal prediction."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .._core.tensors import Data
from .result import ClassPrediction, Prediction, levels_of


def conformal_quantile(
    scores: Tensor, level: float, what: str = "each output", unbounded: bool = False
) -> Tensor:
    """Each column's ⌈(n + 1)·level⌉-th smallest of its n scores. NaN is no score.

    A new score is at most that with probability ``level`` or more. Where n is too small, it is
    infinite if that may be ``unbounded``, and else an error about ``what``.
    """
    counts = (~scores.isnan()).sum(0).cpu()
    ranks = ((counts + 1).double() * level - 1e-9).ceil().long()
    if (too_few := ranks > counts).any() and not unbounded:
        raise ValueError(
            f"A coverage of {level:g} needs at least {math.ceil(level / (1 - level) - 1e-9)} "
            f"held-out targets for {what}, and {int(counts.min())} are too few."
        )
    places = ranks.clamp_max(len(scores)).to(scores.device)[None] - 1
    return (
        scores.sort(0).values.gather(0, places)[0].masked_fill(too_few.to(scores.device), math.inf)
    )


class Conformal:
    """Split conformal prediction, calibrated on the ``prediction`` for held-out rows.

    If new rows are exchangeable with those, a set or interval holds its target with at least the
    probability asked for, on average over both. That holds for each output apart: each column or
    channel of a regression's targets, or each of several binary labels. Pixels and tokens are
    pooled, and within one row they are seldom exchangeable, so there it is approximate.

    :param by_class: let it hold for each class. One with too few rows is then in every set.
    :param groups: each row's group, to let it hold for each group. New rows then need theirs.
    """

    def __init__(
        self, prediction: Prediction, y: Data, *, by_class: bool = False, groups: Data = None
    ) -> None:
        targets = _checked(prediction).read(y)
        if targets.soft or targets.weights is not None:
            raise ValueError("Conformal needs one label or value for each target, and no weights.")
        self._classes, self._axis = isinstance(prediction, ClassPrediction), prediction.output_axis
        if self._classes:
            scores = -prediction.log_prob(y)
        elif by_class:
            raise ValueError("by_class is for classes. For a regression, pass groups.")
        else:
            scores = (targets.values - prediction.mean).abs() / _width(prediction)
        scores = (scores if targets.seen is None else scores.where(targets.seen, torch.nan))[
            ..., None
        ]
        if by_class and isinstance(prediction, ClassPrediction):
            classes = torch.arange(prediction.log_probs.shape[-1], device=scores.device)
            scores = scores.where(targets.values[..., None] == classes, torch.nan)
        self._by_class, self._grouped = by_class, groups is not None
        self._scores = {name: scores[rows] for name, rows in _rows_of(prediction, groups).items()}

    def sets(
        self, prediction: Prediction, prob: float | Sequence[float] = 0.9, *, groups: Data = None
    ) -> Tensor:
        """Whether each class is in the set, with the classes last and several levels first.

        :param groups: the new rows' groups, if the held-out rows had theirs.
        """
        if not (isinstance(_checked(prediction), ClassPrediction) and self._classes):
            raise TypeError("Sets are for classes. For a regression, use interval.")
        return -cast(ClassPrediction, prediction).log_probs <= self._limits(
            prediction, prob, groups
        )

    def interval(
        self, prediction: Prediction, prob: float | Sequence[float] = 0.9, *, groups: Data = None
    ) -> tuple[Tensor, Tensor]:
        """The mean, give or take a multiple of the predictive standard deviation.

        :param groups: the new rows' groups, if the held-out rows had theirs.
        """
        if isinstance(_checked(prediction), ClassPrediction) or self._classes:
            raise TypeError("Intervals are for a regression. For classes, use sets.")
        reach = self._limits(prediction, prob, groups)[..., 0] * _width(prediction)
        return prediction.mean - reach, prediction.mean + reach

    def _limits(
        self, prediction: Prediction, prob: float | Sequence[float], groups: Data
    ) -> Tensor:
        """The largest score that is allowed: [levels], rows, each output, and each class or 1."""
        if self._grouped != (groups is not None):
            raise ValueError(
                "Pass groups both for the held-out rows and for new ones, or for neither."
            )
        (levels, several), like = levels_of(prob), next(iter(self._scores.values()))
        shape = [
            size if i in (self._axis, like.dim() - 1) else 1 for i, size in enumerate(like.shape)
        ]
        limits = like.new_empty(len(levels), len(prediction.noise), *shape[1:])
        for name, rows in _rows_of(prediction, groups).items():
            if name not in self._scores:
                raise ValueError(
                    f"The group {name!r} had no held-out rows, so nothing can be promised."
                )
            scores = self._scores[name]
            scores = scores if self._axis is None else scores.movedim(self._axis, -2)
            columns = scores.reshape(-1, math.prod(shape))
            what = f"group {name!r}" if self._grouped else "each output"
            for limit, level in zip(limits, levels, strict=True):
                quantile = conformal_quantile(columns, level, what, self._by_class)
                limit[rows] = quantile.view(shape)
        return limits if several else limits[0]


def _checked(prediction: Prediction) -> Prediction:
    if not isinstance(prediction, Prediction):
        raise TypeError(
            f"Conformal needs a Prediction from predict, not a {type(prediction).__name__}."
        )
    return prediction


def _rows_of(prediction: Prediction, groups: Data) -> dict[object, Tensor | slice]:
    """The rows of each group, or all of them."""
    if groups is None:
        return {None: slice(None)}
    import pandas

    groups = prediction.in_row_order(groups)
    codes, names = pandas.factorize(
        np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups).ravel()
    )
    if len(codes) != len(prediction.noise) or (codes < 0).any():
        raise ValueError(f"groups must name a group for each of the {len(prediction.noise)} rows.")
    numbers = torch.from_numpy(codes).to(prediction.noise.device)
    rows = numbers.argsort(stable=True).split(numbers.bincount().tolist())
    return dict(zip(names.tolist(), rows, strict=True))


def _width(prediction: Prediction) -> Tensor:
    return prediction.uncertainty.sqrt().clamp_min(1e-12)
