"""``Familiarity``: how unusual an input is, as its rank among inputs like the training data.

A row gets several scores: each watched layer's leverage, the distance of the last one's direction
from the nearest class's, and the entropy or the posterior variance. A score's surprisal is −log of
the share of reference rows that exceed it. The weighted sum of those is ranked once more.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.tensors import Data, tensors_in
from .jacobians import precise, tokens

_RIDGE, _KNOTS, _TINY = 0.01, 128, 1e-30
_OUTPUT_WEIGHT = 2.0


def row_features(layer: nn.Module, inputs: Tensor, x: Data) -> Tensor:
    """A layer's ``inputs`` as one vector a row, whatever padding the network's ``x`` has."""
    each = tokens(layer, inputs)
    if inputs.dim() == 3 and isinstance(layer, nn.Linear):
        mask = x.get("attention_mask") if isinstance(x, Mapping) else None
        if mask is not None and mask.shape == each.shape[:2]:
            return (precise(each) * mask[..., None]).sum(1) / mask.sum(1, True).clamp_min(1)
        if not next(tensors_in(x)).is_floating_point():
            return precise(each[:, 0]).clone()
    return precise(each).mean(1)


class FeatureSums:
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
        found = {"means": means, "axes": axes[:, -rank:].contiguous(), "precisions": 1 / values}
        return found | {"count": count / len(means)}


class Familiarity(nn.Module):
    """Scores and ranks the pooled inputs of ``layers``.

    Its buffers are ``FeatureSums.metric``'s, numbered by layer or named ``…_classes``, and the
    tables of ``rank``.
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

    def scores(
        self, features: Sequence[Tensor], doubt: Tensor | None, seen: bool = False
    ) -> Tensor:
        """The log scores [N, parts]. Rows that were ``seen`` get those they would have had if not.

        ``doubt`` is each row's entropy or variance.
        """
        found = [self._distance(rows, str(i), seen) for i, rows in enumerate(features)]
        if hasattr(self, "means_classes"):
            found.append(self._distance(functional.normalize(features[-1]), "_classes", seen))
        return (torch.stack(found + ([] if doubt is None else [doubt]), 1) + _TINY).log()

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

    def rank(self, scores: Tensor) -> None:
        """Take the ``scores`` of reference rows as what is usual."""
        count = len(scores)
        places = torch.linspace(0, count - 1, min(count, _KNOTS), device="cpu").round().long()
        places = places.to(scores.device)
        self.register_buffer("levels", -(1 - (places + 1).to(scores) / (count + 1)).log())
        self.register_buffer("parts", scores.sort(0).values[places].T.contiguous())
        layers = self._surprisal(scores, self.parts)[:, : len(self.layers)].sum(1, True)
        self.register_buffer("joint", layers.sort(0).values[places].T.contiguous())
        self.register_buffer("total", self._combined(scores).sort(0).values[places].T.contiguous())

    def _combined(self, scores: Tensor) -> Tensor:
        each, count = self._surprisal(scores, self.parts), len(self.layers)
        total = self._surprisal(each[:, :count].sum(1, True), self.joint)
        for i in range(count, each.shape[1]):
            is_distance = i == count and hasattr(self, "means_classes")
            total = total + each[:, i, None] * (1.0 if is_distance else _OUTPUT_WEIGHT)
        return total

    def _surprisal(self, scores: Tensor, knots: Tensor) -> Tensor:
        """Linear between ``knots`` [parts, K], and still growing beyond the last."""
        widths = (knots[:, 1:] - knots[:, :-1]).clamp_min(1e-3)
        passed = ((scores[..., None] - knots[:, :-1]) / widths).clamp(0, 1)
        unit = (knots[:, -1] - knots[:, knots.shape[1] // 2]).clamp_min(1e-3) / self.levels[-1]
        beyond = ((scores - knots[:, -1]).clamp_min(0) / unit).log1p()
        return self.levels[0] + passed @ (self.levels[1:] - self.levels[:-1]) + beyond

    def forward(self, features: Sequence[Tensor], doubt: Tensor | None) -> Tensor:
        """Each row's unfamiliarity."""
        total = self._combined(self.scores(features, doubt))
        return 1 - (-self._surprisal(total, self.total)[:, 0]).exp()
