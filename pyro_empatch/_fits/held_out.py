"""What held-out rows say about a fit's confidence."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from .._data import Batch, Batches
from .._predictive import class_log_probs, per_row, stacked_normals
from .draws import Draws, require_targets
from .fit import Fit, Plan
from .running import Sample

_LOG_WIDEST = math.log(1000)
RowWeights = Callable[[Sequence[Sample], Batch], Tensor]


class HeldOut:
    """Every draw's prediction for some rows. A factor multiplies the present temperature."""

    def __init__(
        self,
        fit: Fit,
        batches: Batches,
        num_samples: int | None,
        seed: int,
        allowed: RowWeights | None = None,
    ) -> None:
        draws, self.parts = Draws(fit, num_samples, Plan(seed)), []
        for batch in batches.epoch():
            samples, each, targets = zip(*draws.distributions(batch.args), strict=True)
            y = require_targets(targets[0])
            weights = torch.tensor([s.weight for s in samples], device=y.device)[:, None]
            weights = weights.expand(-1, len(y))
            weights = weights if allowed is None else weights * allowed(samples, batch)
            self.parts.append(_Rows(each, y, weights))
        self.count = sum(part.y[part.usable].numel() for part in self.parts)

    def nll(self, factor: float) -> float:
        """In all. One more label, a runner-up, keeps a few easy rows from promising certainty."""
        return sum(part.nll(factor, 1 / (self.count + 1)) for part in self.parts)

    def single_nll(self) -> float:
        """For one draw and one row on average, as training measures it."""
        total = sum(float(part.each(1, part.y).mean(0).sum()) for part in self.parts)
        return -total / sum(len(part.y) for part in self.parts)

    def likeliest(self) -> float:
        from scipy.optimize import minimize_scalar

        best = minimize_scalar(
            lambda log_factor: self.nll(math.exp(log_factor)),
            bounds=(-_LOG_WIDEST, _LOG_WIDEST),
            method="bounded",
            options={"xatol": 1e-4},
        )
        return math.exp(best.x)

    def covering(self, coverage: float) -> float:
        from scipy.optimize import bisect

        def excess(log_factor: float) -> float:
            levels = torch.cat([part.levels(math.exp(log_factor)) for part in self.parts])
            return float((2 * levels - 1).abs().quantile(coverage)) - coverage

        if excess(-_LOG_WIDEST) * excess(_LOG_WIDEST) > 0:
            raise ValueError(
                f"No noise scale gives a coverage of {coverage}: the draws' disagreement alone "
                "covers more, or the fit is far off. Leave coverage out, to maximise likelihood."
            )
        return math.exp(bisect(excess, -_LOG_WIDEST, _LOG_WIDEST, xtol=1e-4))

    def recognised(self) -> float:
        """How often a target is likelier than another row's that differs. Chance is a half."""
        wins = losses = 0
        for part in self.parts:
            other = part.y[torch.randperm(len(part.y), device=part.y.device)]
            gap = part.log_prob(1, part.y) - part.log_prob(1, other)
            wins, losses = wins + int((gap > 0).sum()), losses + int((gap < 0).sum())
        return (wins + 5) / (wins + losses + 10)


class _Rows:
    """Every draw's prediction for one batch, with each row's weights on the draws."""

    def __init__(self, each: Sequence[Distribution], y: Tensor, weights: Tensor) -> None:
        self.y = y
        self.usable = weights.sum(0) > 0
        self.log_weights = (weights / weights.sum(0)).log()
        self.logits = None
        if normal := stacked_normals(each):
            self.loc, self.scale = normal.loc, normal.scale
        else:
            self.logits = torch.stack([class_log_probs(d) for d in each])  # type: ignore[misc]
            others = self.logits.mean(0).scatter(-1, y.long().unsqueeze(-1), -math.inf)
            self.rival = others.argmax(-1)

    def levels(self, factor: float) -> Tensor:
        """The predictive distribution function at each target."""
        each = torch.special.ndtr((self.y - self.loc) / (self.scale * factor))
        each = each.reshape(*self.log_weights.shape, -1) * self.log_weights.exp()[..., None]
        return each.sum(0)[self.usable].flatten()

    def each(self, factor: float, y: Tensor) -> Tensor:
        """Log probabilities [draws, rows, targets]."""
        if self.logits is None:
            normal = Normal(self.loc, self.scale * factor, validate_args=False)
            terms = per_row(normal.log_prob(y), 1)
        else:
            labels = y.long().expand(self.logits.shape[:-1]).unsqueeze(-1)
            terms = (self.logits / factor).log_softmax(-1).gather(-1, labels)
        return terms.reshape(*self.log_weights.shape, -1)

    def log_prob(self, factor: float, y: Tensor) -> Tensor:
        terms = self.each(factor, y) + self.log_weights[..., None]
        return terms.logsumexp(0)[self.usable].double()

    def nll(self, factor: float, doubt: float) -> float:
        total = -float(self.log_prob(factor, self.y).sum())
        if self.logits is None:
            return total
        return total - doubt * float(self.log_prob(factor, self.rival).sum())
