"""``Prediction``: the average of the draws' predictive distributions."""

import math
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.nn import functional

from .._data import Data, Placement, as_tensors, check_finite
from .chunks import Chunk, weighted_quantiles
from .targets import check_labels, reshape_targets


class Prediction:
    """What ``predict`` returns.

    ``mean`` holds class probabilities, or the predictive mean. ``noise`` is the uncertainty that
    a single draw has on average, and ``disagreement`` is what the differences between draws add.
    They are entropies in nats for classes, and variances otherwise.
    """

    mean: Tensor
    noise: Tensor
    disagreement: Tensor
    num_draws: int
    _caveat: str | None = None

    @property
    def uncertainty(self) -> Tensor:
        """``noise + disagreement``: the predictive entropy, or the predictive variance."""
        return self.noise + self.disagreement

    def log_prob(self, y: Data) -> Tensor:
        """The log predictive density of each row; for classes, of each label."""
        raise NotImplementedError

    def interval(self, prob: float = 0.9) -> tuple[Tensor, Tensor]:
        """Ends of the central interval: for the target, or for each class's probability."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must lie between 0 and 1, as in 0.9, not {prob!r}.")
        if self._caveat is not None:
            warnings.warn(self._caveat, stacklevel=2)
        lower, upper = self._quantiles([(1 - prob) / 2, (1 + prob) / 2])
        return lower, upper

    def cdf(self, y: Data) -> Tensor:
        """The predictive distribution function at ``y``: its probability integral transform."""
        raise TypeError("Classes have no distribution function. Use a reliability diagram.")

    def _quantiles(self, levels: list[float]) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"Prediction(shape={tuple(self.mean.shape)}, num_draws={self.num_draws})"


def _targets(y: Data, shape: torch.Size, like: Tensor) -> Tensor:
    y = as_tensors(y)
    check_finite(y)
    return Placement(like.device, like.dtype)(reshape_targets(torch.as_tensor(y), shape))


class ClassPrediction(Prediction):
    """Holds running sums, so that its size does not grow with the number of draws.

    ``class_dim`` is where ``mean`` keeps its classes; None stands for a Bernoulli's one number.
    """

    def __init__(
        self,
        log_probs: Tensor,
        noise: Tensor,
        weights: Tensor,
        draws: Tensor | None,
        class_dim: int | None,
    ) -> None:
        self._log_probs, self._weights, self._draws = log_probs, weights, draws
        self._class_dim = class_dim
        probs = log_probs.exp()
        self.mean = self._laid_out(probs)
        self.noise = noise
        self.disagreement = (torch.special.entr(probs).sum(-1) - noise).clamp_min(0)
        self.num_draws = len(weights)

    def log_prob(self, y: Data) -> Tensor:
        labels = _targets(y, self._log_probs.shape[:-1], self._log_probs)
        check_labels(labels, self._log_probs.shape[-1])
        return self._log_probs.gather(-1, labels.long().unsqueeze(-1)).squeeze(-1)

    def _laid_out(self, probs: Tensor) -> Tensor:
        return probs[..., 1] if self._class_dim is None else probs.movedim(-1, self._class_dim)

    def _quantiles(self, levels: list[float]) -> Tensor:
        if self._draws is None:
            raise ValueError(
                "Intervals for class probabilities need every draw, which predict does not keep "
                "by default. Call it with keep_draws=True."
            )
        ends = weighted_quantiles(self._draws, self._weights, levels)
        return torch.stack([self._laid_out(end) for end in ends])


class DensityPrediction(Prediction):
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self.num_draws = len(chunks[0].weights)
        moments = zip(*(chunk.moments() for chunk in chunks), strict=True)
        self.mean, self.noise, self.disagreement = map(torch.cat, moments)

    def log_prob(self, y: Data) -> Tensor:
        return torch.cat([chunk.log_prob(part) for chunk, part in self._split(y)])

    def cdf(self, y: Data) -> Tensor:
        return torch.cat([chunk.cdf(part) for chunk, part in self._split(y)])

    def _split(self, y: Data) -> Iterable[tuple[Chunk, Tensor]]:
        y = _targets(y, self.mean.shape, self.mean).to(self.mean.dtype)
        return zip(self._chunks, y.split([c.num_rows for c in self._chunks]), strict=True)

    def _quantiles(self, levels: list[float]) -> Tensor:
        return torch.cat([chunk.quantiles(levels) for chunk in self._chunks], 1)


def class_log_probs(distribution: Distribution) -> Tensor | None:
    """Normalised log probabilities with the classes last, or None if there are no classes."""
    if isinstance(distribution, Bernoulli):
        logits = distribution.logits
        return torch.stack([functional.logsigmoid(-logits), functional.logsigmoid(logits)], -1)
    if isinstance(distribution, Categorical):
        return distribution.logits
    return None


def average(
    draws: Iterable[tuple[float, Distribution]], class_dim: int, *, keep_draws: bool = False
) -> Prediction:
    """One batch's prediction, from each draw's weight and distribution."""
    weights: list[float] = []
    densities: list[Distribution] = []
    kept: list[Tensor] = []
    total = noise = None
    for weight, distribution in draws:
        weights.append(weight)
        log_probs = class_log_probs(distribution)
        if log_probs is None:
            densities.append(distribution)
            continue
        probs = log_probs.exp()
        if keep_draws:
            kept.append(probs)
        term = log_probs + (math.log(weight) if weight else -math.inf)
        entropy = torch.special.entr(probs).sum(-1) * weight
        total = term if total is None else torch.logaddexp(total, term)
        noise = entropy if noise is None else noise + entropy
    masses = torch.tensor(weights, dtype=torch.float64)
    if total is None or noise is None:
        return DensityPrediction([Chunk(densities, masses)])
    binary = isinstance(distribution, Bernoulli)
    every = torch.stack(kept) if kept else None
    return ClassPrediction(total, noise, masses, every, None if binary else class_dim)


def concatenate(parts: Sequence[Prediction], caveat: str | None) -> Prediction:
    """One prediction for all the batches, whose intervals warn with ``caveat``."""
    whole = _joined(parts)
    whole._caveat = caveat
    return whole


def _joined(parts: Sequence[Prediction]) -> Prediction:
    if len(parts) == 1:
        return parts[0]
    classes = [part for part in parts if isinstance(part, ClassPrediction)]
    if not classes:
        chunks = (part._chunks for part in parts if isinstance(part, DensityPrediction))
        return DensityPrediction([chunk for own in chunks for chunk in own])
    draws = [part._draws for part in classes if part._draws is not None]
    return ClassPrediction(
        torch.cat([part._log_probs for part in classes]),
        torch.cat([part.noise for part in classes]),
        classes[0]._weights,
        torch.cat(draws, 1) if draws else None,
        classes[0]._class_dim,
    )
