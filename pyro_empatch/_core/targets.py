"""Targets in the shape and type that a distribution expects, with those that are missing marked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, transform_to
from torch.nn import functional

from .tensors import Data, is_readable

IGNORED = -100


class Weighted(NamedTuple):
    """``targets`` with ``weights`` that say how often each row counts. It goes wherever y does."""

    targets: Data
    weights: Data


@dataclass(frozen=True)
class Targets:
    """Targets as a distribution takes them, with their mask and weights.

    ``values`` are all possible under the distribution: a filler stands in where not ``seen``.

    ``seen`` has one entry for each of the distribution's independent values, and ``weights`` one
    for each row. ``soft`` values are probabilities, with any classes last.
    """

    values: Data
    seen: Tensor | None = None
    weights: Tensor | None = None
    soft: bool = False

    @property
    def is_plain(self) -> bool:
        return self.seen is None and self.weights is None and not self.soft

    def marked(self) -> Tensor:
        """The values, with −100 or NaN where they are missing."""
        if self.seen is None:
            return self.values
        mark = torch.nan if self.values.is_floating_point() else IGNORED
        return self.values.where(leading(self.seen, self.values), mark)

    def counted(self, terms: Tensor) -> Tensor:
        """``terms``, one for each value, as often as each value counts."""
        terms = terms if self.seen is None else terms.where(self.seen, 0)
        return terms if self.weights is None else terms * leading(self.weights, terms)

    def log_prob(self, distribution: Distribution) -> Tensor:
        """The log density of each value: 0 if it is missing, and the expectation if it is soft."""
        base = unwrap(distribution)
        if self.soft and isinstance(base, Categorical):
            terms = expectation(self.values, base.logits)
        else:
            terms = base.log_prob(self.values)
        return terms if self.seen is None else terms.where(self.seen, 0)


def expectation(probs: Tensor, log_probs: Tensor) -> Tensor:
    return (probs * log_probs.where(probs > 0, 0)).sum(-1)


def leading(small: Tensor, like: Tensor) -> Tensor:
    """``small``, shaped to broadcast against the first dimensions of ``like``."""
    return small.view(small.shape + (1,) * (like.dim() - small.dim()))


def unwrap(distribution: Distribution) -> Distribution:
    """The distribution inside any ``to_event`` wrappers."""
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    return distribution


def split_weights(y: Data, num_rows: int) -> tuple[Data, Tensor | None]:
    if not isinstance(y, Weighted):
        return y, None
    weights = y.weights
    if weights.numel() != num_rows or (is_readable(weights) and not (weights >= 0).all()):
        raise ValueError(
            f"The weights must be {num_rows} numbers, one for each row, and none negative. "
            f"These have shape {tuple(weights.shape)}, and the least is {weights.min():g}."
        )
    return y.targets, weights.reshape(-1) * 1.0


def read_targets(
    y: Data, distribution: Distribution, ignore: int | None = IGNORED, class_dim: int = -1
) -> Targets:
    """``y`` in the shape and type of the distribution's samples.

    Only dimensions of size 1 may differ from a sample's. NaN is missing, as is ``ignore``.
    """
    base = unwrap(distribution)
    y, weights = split_weights(y, base.batch_shape[0])
    if not isinstance(y, Tensor):
        raise TypeError(
            f"The targets must be numbers in one array, not {y!r:.60}. For several heads, give "
            "lift a mapping from their names to likelihoods."
        )
    labels, shape = isinstance(base, Categorical), base.batch_shape + base.event_shape
    soft = isinstance(base, Categorical) and is_soft(y, base.logits, class_dim)
    y = y.movedim(class_dim, -1) if soft else reshape_targets(y, shape, labels)
    missing = y.isnan() if y.is_floating_point() else torch.zeros_like(y, dtype=torch.bool)
    if ignore is not None and isinstance(base, Categorical | Bernoulli):
        missing = missing | ((y if y.is_floating_point() else y.long()) == ignore)
    if labels and not soft:
        y = y.long()
    elif not y.is_floating_point():
        parameters = (
            v for v in vars(base).values() if isinstance(v, Tensor) and v.is_floating_point()
        )
        y = y.to(next((parameter.dtype for parameter in parameters), torch.get_default_dtype()))
    soft |= isinstance(base, Bernoulli) and (not is_readable(y) or bool((y.frac() > 0).any()))
    if is_readable(y) and not missing.any():
        return Targets(y, None, weights, soft)
    events = missing.reshape(*base.batch_shape, -1)
    if is_readable(y) and (events.any(-1) != events.all(-1)).any():
        raise ValueError(
            "Part of a target is NaN, but the likelihood scores each one whole. Make all of it "
            "NaN to leave it out, or use a likelihood whose outputs are independent."
        )
    return Targets(y.where(~missing, filler_for(base, y)), ~events.any(-1), weights, soft)


def is_soft(y: Tensor, logits: Tensor, class_dim: int) -> bool:
    """Whether ``y`` has a probability for each of the ``logits``, whose classes are last."""
    return y.dim() == logits.dim() and y.movedim(class_dim, -1).shape == logits.shape


def filler_for(base: Distribution, y: Tensor) -> Tensor:
    zeros = torch.zeros_like(y)
    if base.support is None or base.support.is_discrete:
        return zeros
    return transform_to(base.support)(zeros + 1).detach()


def reshape_targets(y: Tensor, shape: tuple[int, ...], labels: bool = False) -> Tensor:
    if y.shape == shape:
        return y
    if [n for n in y.shape if n != 1] != [n for n in shape if n != 1]:
        hint = " Labels are class numbers, and lift's class_dim locates the classes."
        raise ValueError(
            f"The targets have shape {tuple(y.shape)}, but the model predicts shape "
            f"{tuple(shape)}. Give one target for each prediction.{hint if labels else ''}"
        )
    return y.reshape(shape)


def check_labels(y: Tensor, num_classes: int, ignore: int | None = IGNORED) -> None:
    if y.dtype == torch.long and y.numel() and int(y.min()) >= 0 and int(y.max()) < num_classes:
        return
    y = y if y.is_floating_point() else y.long()
    bad = (y < 0) | (y >= num_classes)
    if y.is_floating_point():
        bad |= y.frac() > 0
    bad = bad if ignore is None else bad & (y != ignore)
    if bad.any():
        raise ValueError(
            f"The label {y[bad][0].item()!r} is out of range: with {num_classes} classes, labels "
            f"are whole numbers from 0 to {num_classes - 1}. Recode them, add outputs, or give "
            "lift an ignore_index to leave them out."
        )


def check_probabilities(y: Tensor, class_dim: int | None, ignore: int | None) -> None:
    """Raise unless ``y`` are soft labels, which sum to 1 along any ``class_dim``."""
    y = y.float() if ignore is None else y.float().where(y.float() != ignore, torch.nan)
    bad = (y < 0) | (y > 1)
    if bad.any() or (class_dim is not None and ((y.sum(class_dim) - 1).abs() > 0.02).any()):
        shown = f"The label {y[bad][0].item():g} is out of range: " if bad.any() else ""
        raise ValueError(
            f"{shown}soft labels are probabilities from 0 to 1, which sum to 1 over any classes. "
            "For classes that can occur together, use the 'bernoulli' likelihood."
        )


def padded(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Batches joined along ``dim``. Those of shorter sequences or smaller images end in NaN."""
    shapes = [part.shape[dim + 1 :] for part in parts]
    largest = [max(lengths) for lengths in zip(*shapes, strict=True)]
    whole = []
    for part, shape in zip(parts, shapes, strict=True):
        lacking = [most - length for most, length in zip(largest, shape, strict=True)]
        widths = [width for amount in reversed(lacking) for width in (0, amount)]
        mark = torch.nan if part.is_floating_point() else IGNORED
        whole.append(functional.pad(part, widths, value=mark) if any(lacking) else part)
    return torch.cat(whole, dim)
