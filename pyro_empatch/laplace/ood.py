"""``OODScore``: the out-of-distribution score behind ``unfamiliarity``, a rank among familiar rows.

A row gets several scores: each watched layer's leverage, the Mahalanobis distance of the last
one's direction from the nearest class's (Lee and others, 2018), and the entropy or the functional
variance. A score's surprisal is −log of the share of reference rows that exceed it. The weighted
sum of those is ranked once more. Summaries of the first layer's input flag another normalisation.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.nn import functional

from .._core.distributions import entropy, has_classes
from .._core.precision import without_autocast
from ..network.likelihood import Likelihood
from ..prediction.densities import weighted_quantiles
from .features import Watched
from .widening import untempered_centre

_KNOTS = 128
"""A score's distribution over the reference rows is kept as so many quantiles."""
OUTPUT_WEIGHT = 2.0
"""The entropy or the variance counts as much as so many of the other scores."""
_TINY = 1e-30
_ALARM_SLOPE, _LEAST_REACH = 8.0, 0.1
"""Each side of a summary's median is taken to hold at least this share of its range."""
_EXTREME = -math.log(0.01)
"""The summaries add to the total only for rows more extreme than all but this share."""
_WIDE_RANGE = 9.0
"""The range of fewer than e⁹ rows is stretched to about what so many would have."""
_LONGER_TAIL = 1.5
"""A layer's leverage has a longer tail than the summaries."""
_TIE = 2e-3
"""Each knot lies so far above its quantile, or rounding would move a score that many rows share."""
CLASSES = "_classes"
"""The key of the last layer's moments by class. Those of each layer have its number."""


class OODScore(nn.Module):
    """Scores and ranks the pooled inputs of the ``watched`` layers. It is never changed.

    Its buffers are ``FeatureMoments.metric``'s, each with its key as a suffix, and the tables of
    ``ranked``. ``offset`` is the one that the logits had then. The features of a batch are each
    layer's, and last the first layer's summary.
    """

    parts: Tensor
    levels: Tensor
    joint: Tensor
    total: Tensor
    summaries: Tensor
    extremity: Tensor
    output_weight: Tensor

    def __init__(self, watched: Watched, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.watched = watched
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

    @without_autocast
    def scores(
        self, features: Sequence[Tensor], uncertainty: Tensor | None, seen: bool = False
    ) -> Tensor:
        """The log scores [N, parts]. Rows that were ``seen`` get their leave-one-out values."""
        by_layer = features[:-1]
        scores = [self._distance(rows, str(i), seen) for i, rows in enumerate(by_layer)]
        if hasattr(self, f"means{CLASSES}"):
            scores.append(self._distance(functional.normalize(by_layer[-1]), CLASSES, seen))
        if uncertainty is not None:
            scores.append(uncertainty)
        return (torch.stack(scores, 1) + _TINY).log()

    def for_seen_rows(self, has_classes: bool) -> "OODScore":
        """The same for reference rows that were trained on, which lowers the scores of outputs.

        A classifier's are left out. A regression's can be nearly corrected, and count for less.
        """
        tensors = {k: tensor for k, tensor in self.named_buffers() if not k.endswith(CLASSES)}
        weight = torch.full_like(self.output_weight, 0.0 if has_classes else 1.0)
        return OODScore(self.watched, tensors | {"output_weight": weight})

    def with_offset(self, offset: Tensor | None) -> "OODScore":
        """The same, for logits that are to be ranked with this offset."""
        tensors = {name: tensor for name, tensor in self.named_buffers() if name != "offset"}
        return OODScore(
            self.watched, tensors | ({} if offset is None else {"offset": offset.clone()})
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

    def ranked(self, scores: Tensor, summaries: Tensor, weights: Tensor) -> "OODScore":
        """The same, which takes these reference rows, by their ``weights``, as what is usual."""
        count = int(weights.sum().square() / weights.square().sum() + 0.5)
        places = torch.linspace(0, count - 1, min(max(count, 2), _KNOTS), device="cpu").round()

        shares, wanted = weights.cpu().double() / float(weights.sum()), (places + 0.5) / count

        def quantiles(columns: Tensor, above: float = _TIE) -> Tensor:
            return weighted_quantiles(columns, shares, wanted.tolist()).T.contiguous() + above

        levels = -(1 - (places + 1).to(scores) / (count + 1)).log()
        tables = {
            "levels": levels,
            "parts": quantiles(scores),
            "summaries": quantiles(summaries, 0),
        }
        ranked = OODScore(self.watched, dict(self.named_buffers()) | tables)
        of_layers = ranked._surprisal(scores, ranked.parts)[:, : len(self.watched.layers)]
        ranked.register_buffer("joint", quantiles(of_layers.sum(1, keepdim=True)))
        ranked.register_buffer("extremity", quantiles(ranked._extremity(summaries)))
        ranked.register_buffer("total", quantiles(ranked._combined(scores, summaries)))
        return ranked

    def _combined(self, scores: Tensor, summaries: Tensor) -> Tensor:
        surprisals, count = self._surprisal(scores, self.parts), len(self.watched.layers)
        total = self._surprisal(surprisals[:, :count].sum(1, keepdim=True), self.joint)
        for i in range(count, surprisals.shape[1]):
            is_distance = i == count and hasattr(self, f"means{CLASSES}")
            total = total + surprisals[:, i, None] * (1.0 if is_distance else self.output_weight)
        if hasattr(self, "summaries"):
            surprisal = self._surprisal(self._extremity(summaries), self.extremity)
            total = total + _ALARM_SLOPE * (surprisal - _EXTREME).clamp_min(0)
        return total

    def _extremity(self, summaries: Tensor) -> Tensor:
        """The sum [N, 1] of the summaries' surprisals, each on the side where it lies.

        Another normalisation may keep every summary within its range, but moves several at once.
        """
        ties = _TIE * self.summaries.abs().amax(1, keepdim=True)
        above = self._surprisal(summaries, self.summaries + ties)
        below = self._surprisal(-summaries, ties - self.summaries.flip(1))
        return above.maximum(below).sum(1, keepdim=True)

    def _surprisal(self, scores: Tensor, knots: Tensor) -> Tensor:
        """−log of the share of reference rows above: linear between ``knots``, growing beyond."""
        widths = (knots[:, 1:] - knots[:, :-1]).clamp_min(1e-3)
        passed = ((scores[..., None] - knots[:, :-1]) / widths).clamp(0, 1)
        unit = (knots[:, -1] - knots[:, knots.shape[1] // 2]).clamp_min(1e-3) / self.levels[-1]
        beyond = ((scores - knots[:, -1]).clamp_min(0) / unit).log1p()
        return self.levels[0] + (passed * (self.levels[1:] - self.levels[:-1])).sum(-1) + beyond

    def _alarm(self, summaries: Tensor, scores: Tensor) -> Tensor:
        """A surprisal [N] that is 0 within the reference rows' range, and grows quickly beyond.

        A network may be surest of inputs on another scale, so no sum of ranks would flag them.
        """
        count = len(self.watched.layers)
        values, knots = (
            torch.cat([summaries, scores[:, :count]], 1),
            torch.cat([self.summaries, self.parts[:count]]),
        )
        low, middle, high = knots[:, 0], knots[:, knots.shape[1] // 2], knots[:, -1]
        least = _LEAST_REACH * (high - low) + _TIE * knots.abs().amax(1) + _TINY
        below = ((middle - values) / (middle - low).maximum(least))[:, : summaries.shape[1]]
        above = (values - middle) / (high - middle).maximum(least)
        reach = torch.cat([below, above[:, :-count], above[:, -count:] / _LONGER_TAIL], 1).amax(1)
        reach = reach / (_WIDE_RANGE / self.levels[-1]).sqrt().clamp_min(1)
        return self.levels[-1] * (reach - 1).clamp_min(0).mul(_ALARM_SLOPE).log1p()

    def forward(self, features: Sequence[Tensor], uncertainty: Tensor | None) -> Tensor:
        """Each row's unfamiliarity, from 0 to 1."""
        scores = self.scores(features, uncertainty)
        surprisal = self._surprisal(self._combined(scores, features[-1]), self.total)[:, 0]
        if hasattr(self, "summaries"):
            surprisal = surprisal.maximum(self._alarm(features[-1], scores))
        return 1 - (-surprisal).exp()
