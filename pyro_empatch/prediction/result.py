"""``Prediction``: the average of the draws' predictive distributions."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from .._core.distributions import base_constraint, entropy
from .._core.frames import Columns
from .._core.targets import (
    IGNORED,
    Targets,
    check_labels,
    check_probabilities,
    expectation,
    is_soft,
    padded,
    read_targets,
    split_weights,
)
from .._core.tensors import Data, Placement, as_tensors, check_finite, is_count, require_memory
from .densities import DensityMixture, weighted_quantiles

COVERAGE, _BYTES_A_SAMPLE = 0.9, 32
NO_REFERENCE = (
    "This fit has no reference rows, or has been trained since it got them, so nothing says what "
    "is familiar. For a model made by lift, call pyro_empatch.training.measure_doubt(model, guide, "
    "data, holdout), or fit it again with held-out rows. retrofit does this too."
)


class Prediction:
    """What ``predict`` returns.

    ``mean`` holds class probabilities, or the predictive mean. ``noise`` is the aleatoric
    uncertainty, which a single draw has on average. ``disagreement`` is the epistemic uncertainty,
    which the differences between draws add. They are entropies in nats for classes, where the
    second is the mutual information, and variances otherwise. ``output_axis`` is the dimension
    that counts several regression outputs or binary labels.
    """

    mean: Tensor
    noise: Tensor
    disagreement: Tensor
    num_draws: int
    output_axis: int | None = None
    _caveat: str | None = None
    _columns: Columns | None = None
    _ignore: int | None = IGNORED
    _unfamiliarity: Tensor | None = None

    @property
    def unfamiliarity(self) -> Tensor:
        """The out-of-distribution score of each row: the share of familiar inputs that rank lower.

        It is uniform on inputs like those of the fit, of which 5% exceed 0.95.
        """
        if self._unfamiliarity is None:
            raise ValueError(NO_REFERENCE)
        return self._unfamiliarity

    @property
    def uncertainty(self) -> Tensor:
        """``noise + disagreement``: the predictive entropy, or the predictive variance."""
        return self.noise + self.disagreement

    @property
    def support(self) -> tuple[float | None, float | None, bool]:
        """The least and the largest target, where all rows share one; and whether all are whole."""
        return None, None, False

    def log_prob(self, y: Data) -> Tensor:
        """The log predictive density of each row, or for classes of each label; 0 if missing."""
        raise NotImplementedError

    def scores(self, y: Data) -> dict[str, Tensor]:
        """The numbers for each target from which ``evaluate``'s metrics are averaged."""
        lower, upper = self.interval(COVERAGE)
        values = self.read(y).values
        return {
            "log_prob": self.log_prob(y),
            "error": self.mean - values,
            "covered": (lower <= values) & (values <= upper),
        }

    def read(self, y: Data) -> Targets:
        """``y`` as ``values`` in the prediction's shape, and which of them are ``seen``."""
        raise NotImplementedError

    def interval(self, prob: float | Sequence[float] = 0.9) -> tuple[Tensor, Tensor]:
        """Ends of the central interval: for the target, or for each class's probability.

        Several levels make a first dimension.
        """
        levels, several = levels_of(prob)
        if self._caveat is not None:
            warnings.warn(self._caveat, stacklevel=2)
        ends = self._quantiles([(1 + sign * level) / 2 for sign in (-1, 1) for level in levels])
        lower, upper = ends.chunk(2) if several else ends
        return lower, upper

    def cdf(self, y: Data) -> Tensor:
        """The predictive distribution function at ``y``: its probability integral transform."""
        raise TypeError("Classes have no distribution function. Use a reliability diagram.")

    def sample(self, count: int = 1) -> Tensor:
        """``count`` new targets or labels [count, rows, ...], independent between rows."""
        if not is_count(count):
            raise ValueError(f"count must be a whole number, at least 1, not {count!r}.")
        require_memory(
            _BYTES_A_SAMPLE * count * self.noise.numel(),
            f"A sample of {count:,} for each row",
            "Draw fewer at a time, or predict fewer rows.",
            self.noise.device,
        )
        return self._sample(count)

    def _sample(self, count: int) -> Tensor:
        raise NotImplementedError

    def _quantiles(self, levels: list[float]) -> Tensor:
        raise NotImplementedError

    def in_row_order(self, y: Data) -> Data:
        """``y``, once no pandas object in it contradicts the order of the predicted frame."""
        return (self._columns or Columns()).align(y)

    def _given(self, y: Data) -> Data:
        y = as_tensors(self.in_row_order(y))
        check_finite(y, missing=True)
        place = Placement(self.noise.device, self.noise.dtype)
        return place(torch.as_tensor(y) if isinstance(y, int | float) else y)

    def __repr__(self) -> str:
        return f"Prediction(shape={tuple(self.mean.shape)}, num_draws={self.num_draws})"


def levels_of(prob: float | Sequence[float]) -> tuple[list[float], bool]:
    """The levels, and whether they came as a sequence."""
    given = torch.as_tensor(prob, dtype=torch.float64, device="cpu")
    if given.dim() > 1 or not given.numel() or not ((given > 0) & (given < 1)).all():
        raise ValueError(f"prob must lie between 0 and 1, as in 0.9 or [0.5, 0.9], not {prob!r}.")
    return given.flatten().tolist(), given.dim() == 1


class ClassPrediction(Prediction):
    """A prediction of classes, whose size does not grow with the number of draws.

    ``class_dim`` is where ``mean`` keeps its classes; None stands for a Bernoulli's one number.
    ``log_probs`` has them last.
    """

    def __init__(
        self,
        log_probs: Tensor,
        noise: Tensor,
        weights: Tensor,
        draws: Tensor | None,
        class_dim: int | None,
    ) -> None:
        self.log_probs, self._weights, self._draws = log_probs, weights, draws
        self._class_dim = class_dim
        probs = log_probs.exp()
        self.mean = self._laid_out(probs)
        self.noise = noise
        self.disagreement = (entropy(log_probs) - noise).clamp_min(0)
        self.num_draws = len(weights)

    @property
    def is_binary(self) -> bool:
        return self._class_dim is None

    @torch.no_grad()
    def read(self, y: Data) -> Targets:
        y, logits, dim = self._given(y), self.log_probs, self._class_dim
        if dim is None:
            return read_targets(
                y, Bernoulli(logits=logits[..., 1], validate_args=False), self._ignore
            )
        labels = split_weights(y, len(logits))[0]
        if isinstance(labels, Tensor) and not is_soft(labels, logits, dim):
            check_labels(labels.where(labels != IGNORED, 0), logits.shape[-1], self._ignore)
            if labels is y and self._ignore is not None:
                y = y.where(y != IGNORED, self._ignore) if y.is_signed() else y
        shaped = Categorical(logits=logits.new_zeros(1, 1), validate_args=False).expand(
            logits.shape[:-1]
        )
        shaped.logits = logits
        return read_targets(y, shaped, IGNORED if self._ignore is None else self._ignore, dim)

    def log_prob(self, y: Data) -> Tensor:
        targets = self.read(y)
        labels = targets.values
        if self.is_binary:
            check_probabilities(labels, None, None)
            terms = expectation(torch.stack([1 - labels, labels], -1), self.log_probs)
        elif targets.soft:
            terms = expectation(labels, self.log_probs)
        else:
            terms = self.log_probs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        return terms if targets.seen is None else terms.where(targets.seen, 0)

    def _sample(self, count: int) -> Tensor:
        classes = Categorical(logits=self.log_probs.nan_to_num(), validate_args=False)
        return classes.sample((count,)).masked_fill(self.noise.isnan(), IGNORED)

    def scores(self, y: Data) -> dict[str, Tensor]:
        log_prob, targets = self.log_prob(y), self.read(y)
        probs, labels = self.log_probs.exp(), targets.values
        confidence, guess = probs.max(-1)
        if targets.soft:
            wanted = torch.stack([1 - labels, labels], -1) if self.is_binary else labels
            brier, labels = (probs - wanted).square().sum(-1), wanted.argmax(-1)
        else:
            brier = probs.square().sum(-1) - 2 * log_prob.exp() + 1
        return {
            "log_prob": log_prob,
            "brier": brier / 2 if self.is_binary else brier,
            "confidence": confidence,
            "correct": guess == labels.to(guess),
        }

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
    def __init__(self, mixtures: Sequence[DensityMixture]) -> None:
        self._mixtures = mixtures
        self.num_draws = len(mixtures[0].weights)
        moments = zip(*(mixture.moments() for mixture in mixtures), strict=True)
        self.mean, self.noise, self.disagreement = map(padded, moments)

    @property
    def support(self) -> tuple[float | None, float | None, bool]:
        try:
            support = base_constraint(self._mixtures[0].first.support)
        except NotImplementedError:  # A torch distribution need not declare one.
            return None, None, False
        bounds = (getattr(support, f"{end}_bound", None) for end in ("lower", "upper"))
        low, high = (bound if isinstance(bound, int | float) else None for bound in bounds)
        return low, high, getattr(support, "is_discrete", False)

    def log_prob(self, y: Data) -> Tensor:
        return torch.cat([mixture.log_prob(part) for mixture, part in self._split(y)])

    def read(self, y: Data) -> Targets:
        return read_targets(self._given(y), Normal(self.mean, 1.0, validate_args=False))

    def cdf(self, y: Data) -> Tensor:
        return padded([mixture.cdf(part) for mixture, part in self._split(y)])

    def _sample(self, count: int) -> Tensor:
        return padded([mixture.sample(count) for mixture in self._mixtures], 1)

    def _split(self, y: Data) -> Iterator[tuple[DensityMixture, Tensor]]:
        parts = self.read(y).marked().split([mixture.shape[0] for mixture in self._mixtures])
        for mixture, part in zip(self._mixtures, parts, strict=True):
            yield mixture, part[tuple(map(slice, mixture.shape))]

    def _quantiles(self, levels: list[float]) -> Tensor:
        return padded([mixture.quantiles(levels) for mixture in self._mixtures], 1)
