"""The built-in likelihoods."""

import math
from collections.abc import Callable, Sequence

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from .._core.foreign import has_hooks, is_traced
from .._core.targets import filler_for
from .._core.tensors import Data, Nest, is_readable
from .likelihood import Likelihood
from .output_layer import last_operation

_SMALLEST_SCALE, _MOST_CLASSES = 1e-4, 1_000_000
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Labels(Likelihood):
    """A likelihood of logits, which undoes the ``activation`` if the network ends with that."""

    tempers, activation = "logits", ""
    takes_probabilities = None

    def notice(self, output: Tensor) -> None:
        if self.takes_probabilities is not None or is_traced():
            return
        if output.grad_fn is not None and last_operation(output) == self.activation:
            self.takes_probabilities = True
        elif self.activation == "softmax" and output.dim() > 1:
            sums = (output.sum(self.class_dim) - 1).abs().max()
            self.takes_probabilities = bool(output.min() >= 0 and sums < 1e-4)
        elif output.grad_fn is not None:
            self.takes_probabilities = False

    def calibrated(self, logits: Tensor) -> Tensor:
        if not isinstance(factor := self.factor, Tensor):
            return logits
        return (logits if self.offset is None else logits + self.offset) / factor


class Categorical(Labels):
    name, activation = "categorical", "softmax"

    def __init__(self, class_dim: int) -> None:
        super().__init__()
        self.class_dim = class_dim

    def base(self, output: Tensor) -> Distribution:
        if output.dim() < 2 or output.shape[self.class_dim] < 2:
            raise ValueError(
                f"The 'categorical' likelihood needs two or more logits for each label, but the "
                f"network's output has shape {tuple(output.shape)}. For one logit use 'bernoulli'. "
                "A single row needs a batch dimension, as in x[None]."
            )
        logits = output.movedim(self.class_dim, -1)
        if logits.shape[-1] > _MOST_CLASSES:
            raise ValueError(
                f"There may be at most {_MOST_CLASSES:,} classes, and the output has shape "
                f"{tuple(output.shape)}. Check class_dim, or train on a sampled loss of your own."
            )
        if self.takes_probabilities:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        return dist.Categorical(logits=self.calibrated(logits), validate_args=False)

    def nll(self, output: Tensor, y: Nest, weights: Tensor | None = None) -> Tensor:
        self.notice(output)
        if not isinstance(y, Tensor):
            return super().nll(output, y, weights)
        labels = y.dtype == torch.long and y.shape == output.shape[:1]
        usual = labels and output.dim() == 2 and output.shape[1] > 1 and weights is None
        adjusted = self.reshapes_loss or self.takes_probabilities or isinstance(self.factor, Tensor)
        if not usual or adjusted or has_hooks(self):
            return super().nll(output, y, weights)
        ignore = -100 if self.ignore_index is None else self.ignore_index
        return (
            functional.cross_entropy(output, y, ignore_index=ignore, reduction="sum") / y.shape[0]
        )


class Bernoulli(Labels):
    name, activation = "bernoulli", "sigmoid"
    weighted_columns: list[str] | None = None

    def match_labels(self, y: Data) -> Data:
        names, columns = self.weighted_columns, list(getattr(y, "columns", ()))
        if names and columns and names != columns and self.pos_weight is not None:
            if sorted(names) != sorted(columns):
                raise ValueError(f"pos_weight is for {names}, but the targets are {columns}.")
            self.pos_weight = self.pos_weight[[names.index(name) for name in columns]]
            self.weighted_columns = columns
        return y

    def base(self, output: Tensor) -> Distribution:
        logits = output.logit(torch.finfo(output.dtype).eps) if self.takes_probabilities else output
        return dist.Bernoulli(logits=self.calibrated(_flat(logits)), validate_args=False)


class _Dispersed(Likelihood):
    """Learns one scale for each unit or channel of the output layer, which has ``axis``."""

    def __init__(self, num_outputs: int, axis: int) -> None:
        super().__init__()
        self.log_scale, self.axis = nn.Parameter(torch.zeros(num_outputs)), axis

    def output_axis(self, shape: torch.Size) -> int | None:
        axes = (self.axis % len(shape), len(shape) - 1, 1)
        return next(
            (i for i in axes if 0 < i < len(shape) and shape[i] == len(self.log_scale)), None
        )

    def spread_over(self, values: Tensor, loc: Tensor) -> Tensor:
        """One value for each output, shaped to broadcast; pooled if they cannot be found."""
        if (axis := self.output_axis(loc.shape)) is not None:
            return values.view(-1, *[1] * (loc.dim() - axis - 1))
        return values.view(loc.shape[1:]) if loc.shape[1:].numel() == len(values) else values.mean()


class Regression(Likelihood):
    """A likelihood whose first outputs are locations in the targets' units, with a noise scale."""

    tempers = "scale"
    log_scale: nn.Parameter

    def located(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """A location and a scale in the targets' units, and in the precision that those need.

        The network may give standard units, and distances from an ``origin`` [parts, outputs]. That
        is a sum of parts, so that single precision holds it whole.
        """
        axis = self.output_axis(loc.shape)
        shape = () if axis is None else (-1, *[1] * (loc.dim() - axis - 1))
        if self.shift is not None and self.stretch is not None:
            loc = self.shift.view(shape) + self.stretch.view(shape) * loc
        if self.origin is None:
            return loc, scale
        return self.origin.double().sum(0).view(shape) + loc.double(), scale.double()

    @property
    def num_outputs(self) -> int:
        return len(self.log_scale)

    def temperature_shape(self, shape: torch.Size) -> tuple[int, ...]:
        axis = self.output_axis(shape)
        if axis is None or not 1 < shape[axis] == self.num_outputs:
            return ()
        return shape[axis], *[1] * (len(shape) - axis - 1)

    def start_noise(self, scale: Tensor) -> None:
        """Let the noise start at ``scale``, one for each output, unless it has been trained."""
        if not self.log_scale.any():
            log_scale = scale.log()
            self.log_scale.detach().copy_(
                log_scale if log_scale.shape == self.log_scale.shape else log_scale.mean()
            )


class Normal(_Dispersed, Regression):
    name = "normal"

    def base(self, output: Tensor) -> Distribution:
        scale = self.spread_over(self.log_scale, loc := _flat(output)).exp()
        return dist.Normal(*self.located(loc, scale * self.factor), validate_args=False)

    def nll(self, output: Tensor, y: Nest, weights: Tensor | None = None) -> Tensor:
        if not isinstance(y, Tensor):
            return super().nll(output, y, weights)
        loc, log_scale = _flat(output), self.log_scale
        usual = (y.shape, y.dtype) == (loc.shape, loc.dtype)
        usual = usual and loc.dim() == 1 and len(log_scale) == 1 and weights is None
        moved = self.shift is not None or self.origin is not None
        adjusted = moved or isinstance(self.factor, Tensor) or has_hooks(self)
        if usual and not adjusted and is_readable(y):
            squares = functional.mse_loss(loc, y)
            if math.isfinite(squares.item()):  # Or some targets may be missing.
                nll = torch.addcmul(log_scale, squares, (-2 * log_scale).exp(), value=0.5)
                return nll.squeeze(0) + _LOG_ROOT_TWO_PI
        return super().nll(output, y, weights)


class _LazyStudentT(dist.StudentT):
    """Torch's, which would build and check a χ² at once, and so wait for the device."""

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor, validate_args: bool = False) -> None:
        self.df, self.loc, self.scale = torch.broadcast_tensors(df, loc, scale)
        Distribution.__init__(self, self.df.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Distribution:
        return _LazyStudentT(self.df.expand(batch_shape), self.loc, self.scale)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return dist.StudentT(self.df, self.loc, self.scale, validate_args=False).rsample(
            sample_shape
        )


class StudentT(_Dispersed, Regression):
    """Student t noise, whose degrees of freedom are learned too: above 2, to have a variance."""

    name = "student_t"

    def __init__(self, num_outputs: int, axis: int) -> None:
        super().__init__(num_outputs, axis)
        self.log_freedom = nn.Parameter(torch.ones(num_outputs))

    def base(self, output: Tensor) -> Distribution:
        loc = _flat(output)
        scale, more = (self.spread_over(t, loc).exp() for t in (self.log_scale, self.log_freedom))
        loc, scale = self.located(loc, scale * self.factor)
        return _LazyStudentT(2 + more.to(scale.dtype), loc, scale)


class Poisson(Likelihood):
    """The output is the logarithm of the rate."""

    name = "poisson"

    def base(self, output: Tensor) -> Distribution:
        return dist.Poisson(_flat(output).exp(), validate_args=False)


class NegativeBinomial(_Dispersed):
    """The output is the logarithm of the mean μ. The variance is μ + scale · μ²."""

    name = "negative_binomial"

    def base(self, output: Tensor) -> Distribution:
        log_scale = self.spread_over(self.log_scale, log_mean := _flat(output))
        count = (-log_scale).exp()
        return dist.NegativeBinomial(count, logits=log_mean + log_scale, validate_args=False)


class Heteroscedastic(Regression):
    """The first half of the outputs are means; the second half give scales through softplus."""

    name = "heteroscedastic"
    unit: Tensor

    def __init__(self, num_targets: int) -> None:
        super().__init__()
        self.register_buffer("unit", torch.ones(num_targets))

    @property
    def num_outputs(self) -> int:
        return len(self.unit)

    def start_noise(self, scale: Tensor) -> None:
        if (self.unit == 1).all():
            self.unit.copy_(scale if scale.shape == self.unit.shape else scale.mean())

    def base(self, output: Tensor) -> Distribution:
        if output.dim() < 2 or output.shape[-1] % 2:
            raise ValueError(
                "The 'heteroscedastic' likelihood needs two outputs for each target, the means "
                f"and then the scales, but the network's output has shape {tuple(output.shape)}."
            )
        loc, raw = output.chunk(2, -1)
        unit = self.unit if raw.shape[-1] == len(self.unit) else self.unit.mean()
        scale = _flat((functional.softplus(raw) + _SMALLEST_SCALE) * unit) * self.factor
        return dist.Normal(*self.located(_flat(loc), scale), validate_args=False)


class Custom(Likelihood):
    """A user's function, which gets the output as it is."""

    def __init__(self, function: Callable[[Data], Distribution]) -> None:
        super().__init__()
        self.function = function

    def tensor_of(self, output: Data) -> Data:
        return output

    def base(self, output: Data) -> Distribution:
        return self.function(output)

    def fingerprint(self, output: Tensor) -> list[float]:
        distribution = self.function(output)
        inside = filler_for(
            distribution, output.new_zeros(distribution.batch_shape + distribution.event_shape)
        )
        return [float(distribution.log_prob(inside).mean())]


def _flat(output: Tensor) -> Tensor:
    """A single column as a vector."""
    return output[:, 0] if output.shape[1:] == (1,) else torch.atleast_1d(output)
