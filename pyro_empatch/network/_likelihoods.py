"""From a network's output to a distribution over its targets, with one batch row per example."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

_SMALLEST_SCALE = 1e-4


class Likelihood(nn.Module):
    """``temperature`` divides logits or multiplies the noise scale. ``calibrate`` sets it."""

    name: str
    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))

    @property
    def factor(self) -> Tensor | float:
        """The temperature, which takes no part in training."""
        return 1.0 if self.training and torch.is_grad_enabled() else self.temperature

    def tensor_of(self, output: Any) -> Any:
        """The tensor inside what the network returned, in at least single precision."""
        if not isinstance(output, Tensor):
            if isinstance(output, Mapping):
                output = output.get("logits", output.get("out", output))
            output = getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise TypeError(
                f"The network returned a {type(output).__name__}, but the {self.name!r} likelihood "
                "needs a tensor, or an object with `logits`. Return a tensor, or pass a "
                "likelihood of your own that takes this output."
            )
        return output.float() if output.dtype in (torch.bfloat16, torch.float16) else output

    def forward(self, output: Any) -> Distribution:
        base = self.base(output)
        return dist.Independent(base, len(base.batch_shape) - 1) if base.batch_shape[1:] else base

    def base(self, output: Any) -> Distribution:
        raise NotImplementedError

    def check_targets(self, y: Tensor, distribution: Distribution) -> None:
        """Raise if ``y`` holds impossible values. This reads them, so it waits for the device."""

    def targets(self, y: Tensor, distribution: Distribution) -> Tensor:
        return match_targets(y, distribution)

    def nll(self, output: Any, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean over the rows of the negative log-likelihood, each times its weight."""
        distribution = self(output)
        log_prob = distribution.log_prob(self.targets(y, distribution))
        return -(log_prob if weights is None else log_prob * weights).mean()


class Categorical(Likelihood):
    name = "categorical"

    def __init__(self, class_dim: int) -> None:
        super().__init__()
        self.class_dim = class_dim

    def base(self, output: Tensor) -> Distribution:
        if output.dim() < 2 or output.shape[self.class_dim] < 2:
            raise ValueError(
                f"The 'categorical' likelihood needs two or more logits for each label, but the "
                f"network's output has shape {tuple(output.shape)}. For one logit use 'bernoulli'."
            )
        logits = output.movedim(self.class_dim, -1) / self.factor
        return dist.Categorical(logits=logits, validate_args=False)

    def check_targets(self, y: Tensor, distribution: Distribution) -> None:
        check_labels(y, unwrap(distribution).logits.shape[-1])

    def nll(self, output: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        usual = output.dim() == 2 and output.shape[1] > 1 and y.shape == output.shape[:1]
        if usual and weights is None and not isinstance(self.factor, Tensor):
            return functional.cross_entropy(output, y.long())
        return super().nll(output, y, weights)


class Bernoulli(Likelihood):
    name = "bernoulli"

    def base(self, output: Tensor) -> Distribution:
        return dist.Bernoulli(logits=_flat(output) / self.factor, validate_args=False)

    def check_targets(self, y: Tensor, distribution: Distribution) -> None:
        check_labels(y, 2)


class Normal(Likelihood):
    """One learned noise scale for each output unit."""

    name = "normal"

    def __init__(self, num_outputs: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(num_outputs))

    def base(self, output: Tensor) -> Distribution:
        loc = _flat(output)
        per_output = loc.shape[1:] == self.log_scale.shape
        scale = (self.log_scale if per_output else self.log_scale.mean()).exp()
        return dist.Normal(loc, scale * self.factor, validate_args=False)


class Heteroscedastic(Likelihood):
    """The first half of the outputs are means; the second half give scales through softplus."""

    name = "heteroscedastic"

    def base(self, output: Tensor) -> Distribution:
        if output.dim() < 2 or output.shape[-1] % 2:
            raise ValueError(
                "The 'heteroscedastic' likelihood needs two outputs for each target, the means "
                f"and then the scales, but the network's output has shape {tuple(output.shape)}."
            )
        loc, raw = output.chunk(2, -1)
        scale = (functional.softplus(_flat(raw)) + _SMALLEST_SCALE) * self.factor
        return dist.Normal(_flat(loc), scale, validate_args=False)


class Custom(Likelihood):
    name = "custom"

    def __init__(self, function: Callable[[Any], Distribution]) -> None:
        super().__init__()
        self.function = function

    def tensor_of(self, output: Any) -> Any:
        return output

    def base(self, output: Any) -> Distribution:
        distribution = self.function(output)
        if not isinstance(distribution, Distribution) or not distribution.batch_shape:
            raise TypeError(
                "A likelihood must return a distribution whose first batch dimension is the "
                f"rows of the data, but this one returned {distribution!r}."
            )
        if not callable(distribution):  # Pyro can only sample from its own wrappers.
            return dist.Independent(distribution, 0)
        return distribution

    def check_targets(self, y: Tensor, distribution: Distribution) -> None:
        support = unwrap(distribution).support
        if isinstance(unwrap(distribution), torch.distributions.Categorical):
            check_labels(y, support.upper_bound + 1)
        elif not _has_tensor_bounds(support) and not support.check(y).all():
            raise ValueError(
                f"Some targets lie outside the likelihood's support, {support}. "
                "Correct them, or choose a likelihood that allows them."
            )


def _has_tensor_bounds(support: Any) -> bool:
    """Bounds that differ by row, as a binomial's do, cannot be checked against other rows."""
    return any(isinstance(bound, Tensor) and bound.dim() for bound in vars(support).values())


def make_likelihood(likelihood: Any, num_outputs: int, class_dim: int) -> Likelihood:
    if callable(likelihood):
        return Custom(likelihood)
    known: dict[str, Callable[[], Likelihood]] = {
        "categorical": lambda: Categorical(class_dim),
        "bernoulli": Bernoulli,
        "normal": lambda: Normal(num_outputs),
        "heteroscedastic": Heteroscedastic,
    }
    if likelihood not in known:
        raise ValueError(
            f"likelihood must be one of {tuple(known)}, or a function from the network's output "
            f"to a distribution, not {likelihood!r}."
        )
    return known[likelihood]()


def unwrap(distribution: Any) -> Any:
    """The distribution inside any ``to_event`` wrappers."""
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    return distribution


def match_targets(y: Tensor, distribution: Distribution) -> Tensor:
    """``y`` in the shape and type of a sample. Only dimensions of size 1 may differ."""
    base = unwrap(distribution)
    labels = isinstance(base, torch.distributions.Categorical)
    y = reshape_targets(y, distribution.batch_shape + distribution.event_shape, labels)
    if labels:
        return y.long()
    if y.is_floating_point():
        return y
    parameters = (v for v in vars(base).values() if isinstance(v, Tensor) and v.is_floating_point())
    return y.to(next((p.dtype for p in parameters), torch.get_default_dtype()))


def reshape_targets(y: Tensor, shape: tuple[int, ...], labels: bool = False) -> Tensor:
    if y.shape == shape:
        return y
    if [n for n in y.shape if n != 1] != [n for n in shape if n != 1]:
        hint = " Labels are class numbers, and lift's class_dim locates the classes." * labels
        raise ValueError(
            f"The targets have shape {tuple(y.shape)}, but the model predicts shape "
            f"{tuple(shape)}. Give one target for each prediction.{hint}"
        )
    return y.reshape(shape)


def check_labels(y: Tensor, num_classes: int) -> None:
    bad = (y < 0) | (y.double() >= num_classes)
    if y.is_floating_point():
        bad |= y != y.round()
    if bad.any():
        raise ValueError(
            f"The label {y[bad][0].item()!r} is out of range: with {num_classes} classes, labels "
            f"are whole numbers from 0 to {num_classes - 1}. Recode them, or add outputs."
        )


def _flat(output: Tensor) -> Tensor:
    """A single column as a vector."""
    return output[:, 0] if output.shape[1:] == (1,) else torch.atleast_1d(output)
