"""``Prediction``: the average of the draws' predictive distributions."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal
from torch.nn import functional

from .distributions import Chunk, pack_together, weighted_quantiles
from .frames import Columns
from .targets import (
    IGNORED,
    Targets,
    check_labels,
    check_probabilities,
    expectation,
    is_soft,
    leading,
    read_targets,
    split_weights,
)
from .tensors import Data, Placement, as_tensors, check_finite

_FOLDED, _PACKED = 2**16, 32
NO_REFERENCE = (
    "This fit has no reference rows, or has been trained since it got them, so nothing says what "
    "is familiar. For a model made by lift, call pyro_empatch.training.measure_doubt(model, guide, "
    "data, holdout), or fit it again with held-out rows. retrofit does this too."
)


class Prediction:
    """What ``predict`` returns.

    ``mean`` holds class probabilities, or the predictive mean. ``noise`` is the uncertainty that
    a single draw has on average, and ``disagreement`` is what the differences between draws add.
    They are entropies in nats for classes, and variances otherwise. ``output_axis`` is the
    dimension that counts several regression outputs or binary labels.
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
    _reference_caveat: str | None = None

    @property
    def unfamiliarity(self) -> Tensor:
        """For each row, the share of familiar inputs that are less unusual, from 0 to 1.

        It is uniform on inputs like the held-out rows, of which 5% exceed 0.95.
        """
        if self._unfamiliarity is None:
            raise ValueError(NO_REFERENCE)
        if self._reference_caveat is not None:
            warnings.warn(self._reference_caveat, stacklevel=2)
        return self._unfamiliarity

    @property
    def uncertainty(self) -> Tensor:
        """``noise + disagreement``: the predictive entropy, or the predictive variance."""
        return self.noise + self.disagreement

    def log_prob(self, y: Data) -> Tensor:
        """The log predictive density of each row, or for classes of each label; 0 if missing."""
        raise NotImplementedError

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
        """New targets or labels [count, rows, ...], drawn independently for each row."""
        raise NotImplementedError

    def _quantiles(self, levels: list[float]) -> Tensor:
        raise NotImplementedError

    def in_row_order(self, y: Data) -> Data:
        """``y``, with any pandas object in the order of the frame that was predicted."""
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

    def sample(self, count: int = 1) -> Tensor:
        labels = Categorical(logits=self.log_probs.nan_to_num(), validate_args=False).sample(
            (count,)
        )
        return labels.masked_fill(self.noise.isnan(), IGNORED)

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
        self.mean, self.noise, self.disagreement = map(padded, moments)

    def log_prob(self, y: Data) -> Tensor:
        return torch.cat([chunk.log_prob(part) for chunk, part in self._split(y)])

    def read(self, y: Data) -> Targets:
        return read_targets(self._given(y), Normal(self.mean, 1.0, validate_args=False))

    def cdf(self, y: Data) -> Tensor:
        return padded([chunk.cdf(part) for chunk, part in self._split(y)])

    def sample(self, count: int = 1) -> Tensor:
        return padded([chunk.sample(count) for chunk in self._chunks], 1)

    def _split(self, y: Data) -> Iterator[tuple[Chunk, Tensor]]:
        parts = self.read(y).marked().split([chunk.shape[0] for chunk in self._chunks])
        for chunk, part in zip(self._chunks, parts, strict=True):
            yield chunk, part[tuple(map(slice, chunk.shape))]

    def _quantiles(self, levels: list[float]) -> Tensor:
        return padded([chunk.quantiles(levels) for chunk in self._chunks], 1)


def padded(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Batches joined along ``dim``. Those of shorter sequences or smaller images end in NaN."""
    sizes = [
        max(lengths) for lengths in zip(*(part.shape[dim + 1 :] for part in parts), strict=True)
    ]
    whole = []
    for part in parts:
        lacking = [
            size - lengths for size, lengths in zip(sizes, part.shape[dim + 1 :], strict=True)
        ]
        widths = [width for each in reversed(lacking) for width in (0, each)]
        mark = torch.nan if part.is_floating_point() else IGNORED
        whole.append(functional.pad(part, widths, value=mark) if any(lacking) else part)
    return torch.cat(whole, dim)


def class_log_probs(distribution: Distribution) -> Tensor | None:
    """Normalised log probabilities with the classes last, or None if there are no classes."""
    if isinstance(distribution, Bernoulli):
        logits = distribution.logits
        return torch.stack([functional.logsigmoid(-logits), functional.logsigmoid(logits)], -1)
    if isinstance(distribution, Categorical):
        return distribution.logits
    return None


def class_sums(weights: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """log Σ w·p and Σ w·entropy, over the draws that are first in ``log_probs``."""
    weights = leading(weights.to(log_probs), log_probs)
    return (log_probs + weights.log()).logsumexp(0), (weights[..., 0] * entropy(log_probs)).sum(0)


def entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp_min(torch.finfo(log_probs.dtype).min)).sum(-1)


class Averager:
    """Makes one batch's prediction from each draw's weight and distribution.

    Class probabilities are folded into running sums as soon as they take much room.
    """

    def __init__(self, class_dim: int, *, keep_draws: bool = False) -> None:
        self._class_dim: int | None = class_dim
        self._keeps, self._weights, self._densities = (
            keep_draws,
            list[float](),
            list[Distribution](),
        )
        self._waiting, self._kept = list[Tensor](), list[Tensor]()
        self._sums: tuple[Tensor, Tensor] | None = None

    def add(self, weight: float, distribution: Distribution) -> None:
        self._weights.append(weight)
        if (log_probs := class_log_probs(distribution)) is None:
            self._densities.append(distribution)
            if len(self._densities) % _PACKED == 0:
                pack_together(self._densities[-_PACKED:])
            return
        self._waiting.append(log_probs)
        self._class_dim = None if isinstance(distribution, Bernoulli) else self._class_dim
        if len(self._waiting) * log_probs.numel() > _FOLDED:
            self._fold()

    def _fold(self) -> None:
        stacked = torch.stack(self._waiting)
        total, noise = class_sums(stacked.new_tensor(self._weights[-len(stacked) :]), stacked)
        self._kept += [stacked.exp()] if self._keeps else []
        if self._sums is not None:
            total, noise = self._sums[0].logaddexp(total), self._sums[1] + noise
        self._sums, self._waiting = (total, noise), []

    def prediction(
        self, unfamiliarity: Tensor | None = None, caveat: str | None = None
    ) -> Prediction:
        """The average, with the rows' ``unfamiliarity`` and any ``caveat`` on that."""
        found = self._average()
        found._unfamiliarity, found._reference_caveat = unfamiliarity, caveat
        return found

    def _average(self) -> Prediction:
        if self._waiting:
            self._fold()
        weights = torch.tensor(self._weights, dtype=torch.float64, device="cpu")
        if self._sums is None:
            return DensityPrediction([Chunk(self._densities, weights)])
        draws = torch.cat(self._kept) if self._kept else None
        return ClassPrediction(*self._sums, weights, draws, self._class_dim)


def bytes_kept(distribution: Distribution, draws: int, keep_draws: bool) -> int:
    """About the most memory that a prediction takes, for so many draws like this one."""
    log_probs = class_log_probs(distribution)
    if log_probs is None:
        return draws * (2048 + 40 * (distribution.batch_shape + distribution.event_shape).numel())
    return log_probs.nbytes * (4 + 2 * draws * keep_draws)


def concatenate(
    parts: Sequence[Prediction],
    caveat: str | None,
    columns: Columns,
    ignore: int | None,
    axis_of: Callable[[torch.Size], int | None],
) -> Prediction:
    """One prediction for all the batches, whose intervals warn with ``caveat``."""
    whole = _joined(parts)
    scored = [part._unfamiliarity for part in parts if part._unfamiliarity is not None]
    if len(scored) == len(parts):
        whole._unfamiliarity, whole._reference_caveat = (
            torch.cat(scored),
            parts[0]._reference_caveat,
        )
    whole._caveat, whole._columns, whole._ignore = caveat, columns, ignore
    if not isinstance(whole, ClassPrediction) or whole.is_binary:
        whole.output_axis = axis_of(whole.mean.shape)
    return whole


def _joined(parts: Sequence[Prediction]) -> Prediction:
    if len(parts) == 1:
        return parts[0]
    classes = [part for part in parts if isinstance(part, ClassPrediction)]
    if not classes:
        chunks = (part._chunks for part in parts if isinstance(part, DensityPrediction))
        return DensityPrediction([chunk for batch_chunks in chunks for chunk in batch_chunks])
    draws = [part._draws for part in classes if part._draws is not None]
    return ClassPrediction(
        padded([part.log_probs for part in classes]),
        padded([part.noise for part in classes]),
        classes[0]._weights,
        padded(draws, 1) if draws else None,
        classes[0]._class_dim,
    )
