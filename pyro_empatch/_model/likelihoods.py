"""From a network's output to a distribution over its targets, with one batch row per example."""

from collections.abc import Callable, Mapping
from typing import Literal

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from .._data import Data
from .._foreign import has_hooks
from .._predictive import Prediction, check_labels, match_targets, score_prediction, unwrap

LikelihoodName = Literal["categorical", "bernoulli", "normal", "heteroscedastic"]
_SMALLEST_SCALE = 1e-4


class Likelihood(nn.Module):
    """Turns a network's output into a distribution. A subclass defines ``base``.

    To work with ``calibrate``, divide a categorical's or Bernoulli's logits by ``factor``, or
    multiply a normal's scale by it, and say which in ``tempers``. ``class_dim`` is where
    ``Prediction.mean`` keeps the classes. A file only loads into a likelihood of its ``name``.
    """

    name = "custom"
    tempers: Literal["logits", "scale"] | None = None
    class_dim = -1
    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))

    @property
    def factor(self) -> Tensor | float:
        """The temperature, which takes no part in training."""
        return 1.0 if self.training and torch.is_grad_enabled() else self.temperature

    def tensor_of(self, output: Data) -> Data:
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

    def forward(self, output: Data) -> Distribution:
        base = self.base(output)
        if not isinstance(base, Distribution) or not base.batch_shape:
            raise TypeError(
                "A likelihood must return a distribution whose first batch dimension is the "
                f"rows of the data, but this one returned {base!r}."
            )
        plain = len(base.batch_shape) == 1 and callable(base)  # Pyro samples only its own kind.
        return base if plain else dist.Independent(base, len(base.batch_shape) - 1)

    def base(self, output: Data) -> Distribution:
        """The targets' distribution, whose first batch dimension is the rows."""
        raise NotImplementedError(f"{type(self).__name__} has to define base(self, output).")

    def check_targets(self, y: Tensor, distribution: Distribution) -> None:
        """Raise if ``y`` holds impossible values. This reads them, so it waits for the device."""
        base = unwrap(distribution)
        # Bounds that differ by row, as a binomial's do, cannot be checked against other rows.
        by_row = any(isinstance(b, Tensor) and b.dim() for b in vars(base.support).values())
        if isinstance(base, torch.distributions.Categorical):
            check_labels(y, base.logits.shape[-1])
        elif base.support is not None and not by_row and not base.support.check(y).all():
            raise ValueError(
                f"Some targets lie outside the likelihood's support, {base.support}. "
                "Correct them, or choose a likelihood that allows them."
            )

    def targets(self, y: Tensor, distribution: Distribution) -> Tensor:
        """``y`` as the distribution takes it."""
        return match_targets(y, distribution)

    def nll(self, output: Data, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean over the rows of the negative log-likelihood, each times its weight."""
        distribution = self(output)
        log_prob = distribution.log_prob(self.targets(y, distribution))
        return -(log_prob if weights is None else log_prob * weights).mean()

    def scores(self, prediction: Prediction, y: Tensor) -> dict[str, Tensor]:
        """Numbers for each datum. ``evaluate`` reports the mean of any that a subclass adds."""
        return score_prediction(prediction, y)


class Categorical(Likelihood):
    name, tempers = "categorical", "logits"

    def __init__(self, class_dim: int) -> None:
        super().__init__()
        self.class_dim = class_dim

    def base(self, output: Tensor) -> Distribution:
        if output.dim() < 2 or output.shape[self.class_dim] < 2:
            raise ValueError(
                f"The 'categorical' likelihood needs two or more logits for each label, but the "
                f"network's output has shape {tuple(output.shape)}. For one logit use 'bernoulli'."
            )
        logits, factor = output.movedim(self.class_dim, -1), self.factor
        logits = logits / factor if isinstance(factor, Tensor) else logits
        return dist.Categorical(logits=logits, validate_args=False)

    def nll(self, output: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        usual = output.dim() == 2 and output.shape[1] > 1 and y.shape == output.shape[:1]
        if (
            usual
            and weights is None
            and not isinstance(self.factor, Tensor)
            and not has_hooks(self)
        ):
            return functional.cross_entropy(output, y.long())
        return super().nll(output, y, weights)


class Bernoulli(Likelihood):
    name, tempers = "bernoulli", "logits"

    def base(self, output: Tensor) -> Distribution:
        return dist.Bernoulli(logits=_flat(output) / self.factor, validate_args=False)

    def check_targets(self, y: Tensor, distribution: Distribution) -> None:
        check_labels(y, 2)


class Normal(Likelihood):
    """One learned noise scale for each output unit."""

    name, tempers = "normal", "scale"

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

    name, tempers = "heteroscedastic", "scale"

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
    """A user's function, which gets the output as it is."""

    def __init__(self, function: Callable[[Data], Distribution]) -> None:
        super().__init__()
        self.function = function

    def tensor_of(self, output: Data) -> Data:
        return output

    def base(self, output: Data) -> Distribution:
        return self.function(output)


def make_likelihood(
    likelihood: LikelihoodName | Callable[[Data], Distribution], num_outputs: int, class_dim: int
) -> Likelihood:
    if callable(likelihood):
        return likelihood if isinstance(likelihood, Likelihood) else Custom(likelihood)
    known: dict[str, Callable[[], Likelihood]] = {
        "categorical": lambda: Categorical(class_dim),
        "bernoulli": Bernoulli,
        "normal": lambda: Normal(num_outputs),
        "heteroscedastic": Heteroscedastic,
    }
    if likelihood not in known:
        raise ValueError(
            f"likelihood must be one of {tuple(known)}, a Likelihood, or a function from the "
            f"network's output to a distribution, not {likelihood!r}."
        )
    return known[likelihood]()


def _flat(output: Tensor) -> Tensor:
    """A single column as a vector."""
    return output[:, 0] if output.shape[1:] == (1,) else torch.atleast_1d(output)
