"""``OODScore``: the out-of-distribution score behind ``unfamiliarity``, a rank among familiar rows.

A row gets several scores: each watched layer's leverage, the Mahalanobis distance of the last
one's direction from the nearest class's (Lee and others, 2018), and the entropy or the functional
variance. A score's surprisal is −log of the share of reference rows that exceed it. The weighted
sum of those is ranked once more.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.nn import functional

from .._core.distributions import entropy, has_classes
from .._core.tensors import Nest, tensors_in
from ..network.likelihood import Likelihood
from .layers import precise, tokens
from .widening import untempered_centre

_RIDGE = 0.01
"""The share of the features' mean variance that is added along every axis."""
_KNOTS = 128
"""A score's distribution over the reference rows is kept as so many quantiles."""
_OUTPUT_WEIGHT = 2.0
"""The entropy or the variance counts as much as so many of the other scores."""
_TINY = 1e-30
CLASSES = "_classes"
"""The key of the last layer's moments by class. Those of each layer have its number."""


def row_features(layer: nn.Module, inputs: Tensor, x: Nest) -> Tensor:
    """A layer's ``inputs`` as one vector a row, whatever padding the network's ``x`` has."""
    vectors = tokens(layer, inputs)
    if inputs.dim() == 3 and isinstance(layer, nn.Linear):
        mask = x.get("attention_mask") if isinstance(x, Mapping) else None
        if isinstance(mask, Tensor) and mask.shape == vectors.shape[:2]:
            return (precise(vectors) * mask[..., None]).sum(1) / mask.sum(1, True).clamp_min(1)
        if not next(tensors_in(x)).is_floating_point():
            return precise(vectors[:, 0]).clone()
    return precise(vectors).mean(1)


class FeatureMoments:
    """The means of vectors in each of so many ``groups``, and their covariance about those."""

    def __init__(self, groups: int = 1) -> None:
        self.groups = groups
        self._origin: Tensor | None = None

    def add(self, rows: Tensor, labels: Tensor | None = None) -> None:
        if self._origin is None:  # Sums about a typical row lose no digits.
            self._origin = rows.mean(0)
            self._products = rows.new_zeros(rows.shape[1], rows.shape[1])
            self._sums = rows.new_zeros(self.groups, rows.shape[1] + 1)
        rows = rows - self._origin
        labels = rows.new_zeros(len(rows), dtype=torch.long) if labels is None else labels
        self._products.addmm_(rows.T, rows)
        self._sums.index_add_(0, labels, functional.pad(rows, (0, 1), value=1.0))

    def metric(self, rank: int) -> dict[str, Tensor]:
        """The ``means``, the leading ``axes``, and the ``precisions`` along and beside them."""
        sums = self._sums.cpu()
        sums, counts = sums[sums[:, -1] > 0].tensor_split([-1], 1)
        means, count = sums / counts, counts.sum()
        values, axes = torch.linalg.eigh((self._products.cpu() - means.T @ sums) / count)
        values, rank = values.clamp_min(0), min(rank, len(values), int(count))
        rest = values[: max(len(values) - rank, 1)].mean()
        values = torch.cat([values[-rank:], rest[None]]) + _RIDGE * values.mean() + 1e-12
        means = means + cast(Tensor, self._origin).cpu()
        leading_axes = axes[:, -rank:].contiguous()
        return {
            "means": means,
            "axes": leading_axes,
            "precisions": 1 / values,
            "count": count / len(means),
        }


class OODScore(nn.Module):
    """Scores and ranks the pooled inputs of ``layers``. It is never changed.

    Its buffers are ``FeatureMoments.metric``'s, each with its key as a suffix, and the tables of
    ``ranked``. ``offset`` is the one that the logits had then.
    """

    parts: Tensor
    levels: Tensor
    joint: Tensor
    total: Tensor

    def __init__(self, layers: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layers = list(layers)
        for key, tensor in tensors.items():
            self.register_buffer(key, tensor)

    def uncertainty(
        self, distribution: Distribution, head: Likelihood, variance: Tensor | None
    ) -> Tensor | None:
        """For each row the entropy at a temperature of 1, or else its centre's mean ``variance``.

        The logits get the offset that they were ranked with, so that calibration moves no score.
        """
        by_target = variance
        if has_classes(distribution):
            then, now = getattr(self, "offset", 0.0), 0.0 if head.offset is None else head.offset
            logits = untempered_centre(distribution, head) + (then - now)
            if not isinstance(distribution, Categorical):
                logits = torch.stack([logits, torch.zeros_like(logits)], -1)
            by_target = entropy(logits.log_softmax(-1))
        return None if by_target is None else by_target.reshape(by_target.shape[0], -1).mean(1)

    def scores(
        self, features: Sequence[Tensor], uncertainty: Tensor | None, seen: bool = False
    ) -> Tensor:
        """The log scores [N, parts]. Rows that were ``seen`` get their leave-one-out values."""
        scores = [self._distance(rows, str(i), seen) for i, rows in enumerate(features)]
        if hasattr(self, f"means{CLASSES}"):
            scores.append(self._distance(functional.normalize(features[-1]), CLASSES, seen))
        if uncertainty is not None:
            scores.append(uncertainty)
        return (torch.stack(scores, 1) + _TINY).log()

    def with_offset(self, offset: Tensor | None) -> "OODScore":
        """The same, for logits that are to be ranked with this offset."""
        tensors = {name: tensor for name, tensor in self.named_buffers() if name != "offset"}
        return OODScore(
            self.layers, tensors | ({} if offset is None else {"offset": offset.clone()})
        )

    def _distance(self, rows: Tensor, key: str, seen: bool) -> Tensor:
        """The squared Mahalanobis distance from the nearest mean."""
        names = "means", "axes", "precisions", "count"
        means, axes, precisions, count = (getattr(self, name + key) for name in names)
        centre, stretch = means.mean(0), (precisions[:-1] / precisions[-1]).sqrt() - 1
        rows, means = (t + (t @ axes * stretch) @ axes.T for t in (rows - centre, means - centre))
        gaps = (means.square().sum(1) - 2 * rows @ means.T).amin(1) + rows.square().sum(1)
        distance = gaps.clamp_min(0) * precisions[-1]
        if not seen:
            return distance
        leverage = (rows @ axes).square().sum(1) * precisions[-1] if len(means) == 1 else distance
        left = (1 - leverage / (count * len(means))).clamp_min(0.05)
        return distance / left * (count / (count - 1).clamp_min(1)).square()

    def ranked(self, scores: Tensor) -> "OODScore":
        """The same, which takes these ``scores`` of reference rows as what is usual."""
        count = len(scores)
        places = torch.linspace(0, count - 1, min(count, _KNOTS), device="cpu").round().long()
        places = places.to(scores.device)

        def quantiles(columns: Tensor) -> Tensor:
            return columns.sort(0).values[places].T.contiguous()

        levels = -(1 - (places + 1).to(scores) / (count + 1)).log()
        tables = {"levels": levels, "parts": quantiles(scores)}
        ranked = OODScore(self.layers, dict(self.named_buffers()) | tables)
        of_layers = ranked._surprisal(scores, ranked.parts)[:, : len(self.layers)]
        ranked.register_buffer("joint", quantiles(of_layers.sum(1, keepdim=True)))
        ranked.register_buffer("total", quantiles(ranked._combined(scores)))
        return ranked

    def _combined(self, scores: Tensor) -> Tensor:
        surprisals, count = self._surprisal(scores, self.parts), len(self.layers)
        total = self._surprisal(surprisals[:, :count].sum(1, keepdim=True), self.joint)
        for i in range(count, surprisals.shape[1]):
            is_distance = i == count and hasattr(self, f"means{CLASSES}")
            total = total + surprisals[:, i, None] * (1.0 if is_distance else _OUTPUT_WEIGHT)
        return total

    def _surprisal(self, scores: Tensor, knots: Tensor) -> Tensor:
        """−log of the share of reference rows above: linear between ``knots``, growing beyond."""
        widths = (knots[:, 1:] - knots[:, :-1]).clamp_min(1e-3)
        passed = ((scores[..., None] - knots[:, :-1]) / widths).clamp(0, 1)
        unit = (knots[:, -1] - knots[:, knots.shape[1] // 2]).clamp_min(1e-3) / self.levels[-1]
        beyond = ((scores - knots[:, -1]).clamp_min(0) / unit).log1p()
        return self.levels[0] + passed @ (self.levels[1:] - self.levels[:-1]) + beyond

    def forward(self, features: Sequence[Tensor], uncertainty: Tensor | None) -> Tensor:
        """Each row's unfamiliarity, from 0 to 1."""
        total = self._combined(self.scores(features, uncertainty))
        return 1 - (-self._surprisal(total, self.total)[:, 0]).exp()
