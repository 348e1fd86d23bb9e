"""Sets and intervals whose coverage is guaranteed, by split conformal prediction."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from .._core.file import Location, read_as_written, write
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


class Rule(NamedTuple):
    """How a limit on the scores becomes sets or intervals. ``axis`` counts any several outputs.

    The targets lie from ``low`` to ``high``, where those are known, and may all be ``whole``.
    """

    has_classes: bool
    by_class: bool
    allow_empty: bool
    axis: int | None
    low: float | None
    high: float | None
    whole: bool

    def sets(self, log_probs: Tensor, limits: Tensor) -> Tensor:
        inside = -log_probs <= limits
        return inside if self.allow_empty else inside | (log_probs >= log_probs.amax(-1, True))

    def interval(self, mean: Tensor, variance: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        """It leaves out what no target can be, which costs no coverage."""
        reach = limits[..., 0] * _deviation(variance)
        lower, upper = mean - reach, mean + reach
        if self.whole:
            lower, upper = lower.ceil().minimum(mean.round()), upper.floor().maximum(mean.round())
        lower = lower if self.low is None else lower.clamp_min(self.low)
        return lower, upper if self.high is None else upper.clamp_max(self.high)


class Conformal:
    """Split conformal prediction, calibrated on the ``prediction`` for held-out rows.

    If new rows are exchangeable with those, a set or interval holds its target with at least the
    probability asked for, on average over both. That holds for each output apart: each column or
    channel of a regression's targets, or each of several binary labels. Pixels and tokens are
    pooled, and within one row they are seldom exchangeable, so there it is approximate.

    :param by_class: let it hold for each class. One with too few rows is then in every set.
    :param groups: each row's group, to let it hold for each group. New rows then need theirs.
    :param allow_empty: otherwise, every set holds at least the likeliest class.
    """

    def __init__(
        self,
        prediction: Prediction,
        y: Data,
        *,
        by_class: bool = False,
        groups: Data = None,
        allow_empty: bool = True,
    ) -> None:
        targets = _checked(prediction).read(y)
        if targets.soft or targets.weights is not None:
            raise ValueError("Conformal needs one label or value for each target, and no weights.")
        has_classes, axis = isinstance(prediction, ClassPrediction), prediction.output_axis
        self.rule = Rule(has_classes, by_class, allow_empty, axis, *prediction.support)
        if has_classes:
            scores = -prediction.log_prob(y)
        elif by_class:
            raise ValueError("by_class is for classes. For a regression, pass groups.")
        else:
            scores = (targets.values - prediction.mean).abs() / _deviation(prediction.uncertainty)
        seen = torch.ones_like(scores, dtype=torch.bool) if targets.seen is None else targets.seen
        if (scores.isnan() & seen).any():
            raise ValueError(
                "The prediction has no mean to put intervals round, since its tails are too heavy "
                "for a mean or a variance. Use its own interval, or more degrees of freedom."
            )
        scores = scores.where(seen, torch.nan)[..., None]
        if by_class and isinstance(prediction, ClassPrediction):
            classes = torch.arange(prediction.log_probs.shape[-1], device=scores.device)
            scores = scores.where(targets.values[..., None] == classes, torch.nan)
        self._scores = {name: scores[rows] for name, rows in _rows_of(prediction, groups).items()}

    def sets(
        self, prediction: Prediction, prob: float | Sequence[float] = 0.9, *, groups: Data = None
    ) -> Tensor:
        """Whether each class is in the set, with the classes last and several levels first.

        :param groups: the new rows' groups, if the held-out rows had theirs.
        """
        if not (isinstance(_checked(prediction), ClassPrediction) and self.rule.has_classes):
            raise TypeError("Sets are for classes. For a regression, use interval.")
        limits = self._for_rows(prediction, prob, groups)
        return self.rule.sets(cast(ClassPrediction, prediction).log_probs, limits)

    def interval(
        self, prediction: Prediction, prob: float | Sequence[float] = 0.9, *, groups: Data = None
    ) -> tuple[Tensor, Tensor]:
        """The mean, give or take so many predictive standard deviations, within the support.

        :param groups: the new rows' groups, if the held-out rows had theirs.
        """
        if isinstance(_checked(prediction), ClassPrediction) or self.rule.has_classes:
            raise TypeError("Intervals are for a regression. For classes, use sets.")
        limits = self._for_rows(prediction, prob, groups)
        return self.rule.interval(prediction.mean, prediction.uncertainty, limits)

    def thresholds(self, prob: float = 0.9, *, group: Hashable = None) -> Tensor:
        """The least probability of a class in a set, or an interval's reach in deviations.

        There is one for each output, and with ``by_class`` for each class. After a calibration by
        groups, name the ``group`` that is meant.
        """
        limits = self.limits(prob, group).squeeze()
        return (-limits).exp() if self.rule.has_classes else limits

    def limits(self, prob: float, group: Hashable = None) -> Tensor:
        """The largest score that is allowed, shaped for one row, with each class or 1 last."""
        (level,), _ = levels_of(float(prob))
        if group not in self._scores:
            raise ValueError(
                "Pass groups both for the held-out rows and for new ones, or for neither."
                if group is None or None in self._scores
                else f"The group {group!r} had no held-out rows, so nothing can be promised."
            )
        scores, axis = self._scores[group], self.rule.axis
        shape = [
            size if i in (axis, scores.dim() - 1) else 1 for i, size in enumerate(scores.shape)
        ]
        columns = (scores if axis is None else scores.movedim(axis, -2)).reshape(
            -1, math.prod(shape)
        )
        what = "each output" if group is None else f"group {group!r}"
        return conformal_quantile(columns, level, what, self.rule.by_class).view(shape)

    def save(self, path: Location) -> None:
        """Write the held-out rows' scores to a file, which holds neither their inputs nor a fit."""
        if odd := [name for name in self._scores if not isinstance(name, str | int | float | None)]:
            raise TypeError(f"A file cannot hold the group {odd[0]!r}. Name the groups by text.")
        tensors = {str(number): scores for number, scores in enumerate(self._scores.values())}
        write(
            path, tensors, {"contents": "Conformal", "rule": self.rule, "groups": [*self._scores]}
        )

    @classmethod
    def load(cls, path: Location) -> Self:
        """The one that ``save`` wrote."""
        tensors, header = read_as_written(path, "Conformal")
        loaded = cls.__new__(cls)
        loaded.rule = Rule(*header["rule"])
        loaded._scores = {name: tensors[str(i)] for i, name in enumerate(header["groups"])}
        return loaded

    def __repr__(self) -> str:
        rows, what = (
            sum(map(len, self._scores.values())),
            "sets" if self.rule.has_classes else "intervals",
        )
        groups = "" if None in self._scores else f" in {len(self._scores)} groups"
        return f"Conformal({what}, from {rows:,} held-out rows{groups})"

    def _for_rows(
        self, prediction: Prediction, prob: float | Sequence[float], groups: Data
    ) -> Tensor:
        """The ``limits`` of each row, with any several levels first."""
        (levels, several), by_group = levels_of(prob), _rows_of(prediction, groups)
        own = [torch.stack([self.limits(level, name) for level in levels]) for name in by_group]
        limits = prediction.noise.new_empty(len(levels), len(prediction.noise), *own[0].shape[2:])
        for rows, of_group in zip(by_group.values(), own, strict=True):
            limits[:, rows] = of_group.to(limits)
        return limits if several else limits[0]


def _checked(prediction: Prediction) -> Prediction:
    if not isinstance(prediction, Prediction):
        raise TypeError(
            f"Conformal needs a Prediction from predict, not a {type(prediction).__name__}."
        )
    return prediction


def _rows_of(prediction: Prediction, groups: Data) -> dict[Hashable, Tensor | slice]:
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


def _deviation(variance: Tensor) -> Tensor:
    """The standard deviation, or 1 where tails are too heavy to have one. Any scale covers."""
    return variance.nan_to_num(1.0, 1.0).sqrt().clamp_min(1e-12)
