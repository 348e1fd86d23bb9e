"""What the out-of-distribution score reads of a row, and its moments over the training rows."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.precision import without_autocast
from .._core.tensors import Nest, tensors_in
from .layers import precise, tokens

_RIDGE = 0.01
"""The share of the features' mean variance that is added along every axis."""
_TINY, _FLAT = 1e-12, 1e-3
"""A row's contrast is at least the second times its size, as few inputs can tie by chance."""


class Watched(NamedTuple):
    """The ``layers`` whose inputs are scored.

    Of a sequence they take the ``first_token``, or else the mean over its ``attention_mask``.
    """

    layers: Sequence[str]
    first_token: bool

    @classmethod
    def of(cls, layers: Sequence[str], net: nn.Module, x: Nest) -> "Watched":
        """Where tokens come with no mask, only the first is sure not to be padding."""
        takes_mask = isinstance(x, Mapping) and "attention_mask" in x
        takes_mask = takes_mask or hasattr(net, "base_model_prefix")  # It then assumes ones.
        has_tokens = not any(first.is_floating_point() for first in islice(tensors_in(x), 1))
        return cls(list(layers), has_tokens and not takes_mask)

    def features(self, layer: nn.Module, inputs: Tensor, x: Nest) -> Tensor:
        """A layer's ``inputs`` as one vector a row, whatever padding the network's ``x`` has."""
        vectors, mask = self._tokens(layer, inputs, x)
        return _mean(vectors, mask)

    def summary(self, layer: nn.Module, inputs: Tensor, x: Nest) -> Tensor:
        """Each row's mean, log size, log contrast, least and largest of its ``inputs``: [N, 5]."""
        vectors, mask = self._tokens(layer, inputs, x)
        if mask is not None:
            vectors = vectors.where(mask > 0, _mean(vectors, mask)[:, None])
        mean, square = (_mean(part, mask).mean(1) for part in (vectors, vectors.square()))
        contrast = _mean((vectors - mean[:, None, None]).square(), mask).mean(1) + _FLAT * square
        ends = vectors.amin((1, 2)), vectors.amax((1, 2))
        return torch.stack([mean, (square + _TINY).log(), (contrast + _TINY).log(), *ends], 1)

    def _tokens(self, layer: nn.Module, inputs: Tensor, x: Nest) -> tuple[Tensor, Tensor | None]:
        vectors = precise(tokens(layer, inputs))
        if inputs.dim() != 3 or not isinstance(layer, nn.Linear):
            return vectors, None
        if self.first_token:
            return vectors[:, :1], None
        mask = x.get("attention_mask") if isinstance(x, Mapping) else None
        fits = isinstance(mask, Tensor) and mask.shape == vectors.shape[:2]
        return vectors, cast(Tensor, mask)[..., None] if fits else None


UNWATCHED = Watched((), False)


def _mean(vectors: Tensor, mask: Tensor | None) -> Tensor:
    return vectors.mean(1) if mask is None else (vectors * mask).sum(1) / mask.sum(1).clamp_min(1)


class FeatureMoments:
    """The means of vectors in each of so many ``groups``, and their covariance about those."""

    def __init__(self, groups: int = 1) -> None:
        self.groups, self._num_rows = groups, 0
        self._origin: Tensor | None = None

    @without_autocast
    def add(self, rows: Tensor, weights: Tensor, labels: Tensor | None = None) -> None:
        if self._origin is None:  # Sums about a typical row lose no digits.
            self._origin = rows.mean(0)
            self._products = rows.new_zeros(rows.shape[1], rows.shape[1])
            self._sums = rows.new_zeros(self.groups, rows.shape[1] + 1)
        rows, weights = rows - self._origin, weights.to(rows)[:, None]
        labels = rows.new_zeros(len(rows), dtype=torch.long) if labels is None else labels
        self._products.addmm_(rows.T, rows * weights)
        self._sums.index_add_(0, labels, functional.pad(rows, (0, 1), value=1.0) * weights)
        self._num_rows += int(weights.count_nonzero())

    @without_autocast
    def metric(self, rank: int) -> dict[str, Tensor]:
        """The ``means``, the leading ``axes``, and the ``precisions`` along and beside them."""
        sums = self._sums.cpu()
        sums, counts = sums[sums[:, -1] > 0].tensor_split([-1], 1)
        means = sums / counts
        values, axes = torch.linalg.eigh((self._products.cpu() - means.T @ sums) / counts.sum())
        values, rank = values.clamp_min(0), min(rank, len(values), self._num_rows)
        rest = values[: max(len(values) - rank, 1)].mean()
        values = torch.cat([values[-rank:], rest[None]]) + _RIDGE * values.mean() + 1e-12
        means = means + cast(Tensor, self._origin).cpu()
        leading_axes = axes[:, -rank:].contiguous()
        return {
            "means": means,
            "axes": leading_axes,
            "precisions": 1 / values,
            "count": means.new_tensor(self._num_rows / len(means)),
        }
