"""The built-in likelihoods, and the one that a user's description stands for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from .._core.foreign import has_hooks
from .._core.tensors import Data, as_tensors
from .likelihood import Heads, Likelihood, Loss
from .output_layer import final_activation

LikelihoodName = Literal[
    "categorical",
    "bernoulli",
    "normal",
    "heteroscedastic",
    "student_t",
    "poisson",
    "negative_binomial",
]
Single = LikelihoodName | Likelihood | Callable[..., Distribution | Tensor]
Described = Single | Mapping[str | int, Single | tuple[Single, float]]
_SMALLEST_SCALE = 1e-4


class Categorical(Likelihood):
    name, tempers = "categorical", "logits"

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
        logits, factor = output.movedim(self.class_dim, -1), self.factor
        if self.takes_probabilities:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        logits = logits / factor if isinstance(factor, Tensor) else logits
        return dist.Categorical(logits=logits, validate_args=False)

    def nll(self, output: Tensor, y: Data, weights: Tensor | None = None) -> Tensor:
        labels = isinstance(y, Tensor) and y.dtype == torch.long and y.shape == output.shape[:1]
        usual = labels and output.dim() == 2 and output.shape[1] > 1 and weights is None
        adjusted = self.reshapes_loss or self.takes_probabilities or isinstance(self.factor, Tensor)
        if not usual or adjusted or has_hooks(self):
            return super().nll(output, y, weights)
        ignore = -100 if self.ignore_index is None else self.ignore_index
        return (
            functional.cross_entropy(output, y, ignore_index=ignore, reduction="sum") / y.shape[0]
        )


class Bernoulli(Likelihood):
    name, tempers = "bernoulli", "logits"

    def base(self, output: Tensor) -> Distribution:
        logits = output.logit(torch.finfo(output.dtype).eps) if self.takes_probabilities else output
        return dist.Bernoulli(logits=_flat(logits) / self.factor, validate_args=False)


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
        return dist.Normal(loc, scale * self.factor, validate_args=False)


class StudentT(_Dispersed, Regression):
    """Student t noise, whose degrees of freedom are learned too: above 2, to have a variance."""

    name = "student_t"

    def __init__(self, num_outputs: int, axis: int) -> None:
        super().__init__(num_outputs, axis)
        self.log_freedom = nn.Parameter(torch.ones(num_outputs))

    def base(self, output: Tensor) -> Distribution:
        loc = _flat(output)
        scale, more = (self.spread_over(t, loc).exp() for t in (self.log_scale, self.log_freedom))
        return dist.StudentT(2 + more, loc, scale * self.factor, validate_args=False)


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


@dataclass(frozen=True)
class LabelOptions:
    """``lift``'s options for classes, which every head that has classes gets."""

    class_dim: int
    ignore_index: int | None
    label_smoothing: float
    class_weight: Data
    pos_weight: Data

    def apply(self, heads: Sequence[Likelihood]) -> None:
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(f"label_smoothing must lie in [0, 1), not {self.label_smoothing!r}.")
        takers = {"class_weight": Categorical, "pos_weight": Bernoulli}
        for name, default in (
            ("ignore_index", -100),
            ("label_smoothing", 0),
            *((n, None) for n in takers),
        ):
            value = getattr(self, name)
            if value is default or (name not in takers and value == default):
                continue
            kinds = takers.get(name, (Categorical, Bernoulli))
            affected = [h for h in heads if isinstance(h, kinds) or h.name == "custom"]
            if not affected:
                raise ValueError(f"{name} does not apply to the {heads[0].name!r} likelihood.")
            if name in takers:
                value = torch.as_tensor(as_tensors(value)).to(torch.get_default_dtype())
                if not (value >= 0).all():
                    raise ValueError(f"{name} must not be negative or NaN, but is {value}.")
            for head in affected:
                setattr(head, name, value)


def make_likelihood(
    described: Described, net: nn.Module, layers: Sequence[str], options: LabelOptions
) -> Likelihood:
    """The likelihood that ``described`` stands for, given the names of the output ``layers``."""
    likelihood: Likelihood
    if isinstance(described, Mapping):
        heads = {}
        for number, (key, entry) in enumerate(described.items()):
            single, share = entry if isinstance(entry, tuple) else (entry, 1.0)
            layer = [name for name in layers if str(key) in name.split(".")]
            layer = layer or list(
                layers[number : number + 1] if len(layers) == len(described) else ()
            )
            heads[key] = _single(single, net, layer, options.class_dim), float(share)
        likelihood = Heads(heads)
    else:
        likelihood = _single(described, net, layers, options.class_dim)
        last = {"categorical": "softmax", "bernoulli": "sigmoid"}.get(likelihood.name)
        if last is not None and isinstance(described, str):
            likelihood.takes_probabilities = final_activation(net) == last
    options.apply(list(likelihood.heads().values()))
    return likelihood


def _single(described: Single, net: nn.Module, layers: Sequence[str], class_dim: int) -> Likelihood:
    if isinstance(described, Likelihood):
        return described
    if callable(described):
        return Loss(described) if _takes_targets(described) else Custom(described)  # type: ignore[arg-type]
    layer = net.get_submodule(layers[0]) if len(layers) == 1 else None
    shape: tuple[int, int] = getattr(layer, "out_features", 1), -1
    shape = (channels, 1) if (channels := getattr(layer, "out_channels", 0)) else shape
    known: dict[str, Callable[[], Likelihood]] = {
        "categorical": lambda: Categorical(class_dim),
        "bernoulli": Bernoulli,
        "normal": lambda: Normal(*shape),
        "heteroscedastic": lambda: Heteroscedastic(max(shape[0] // 2, 1)),
        "student_t": lambda: StudentT(*shape),
        "poisson": Poisson,
        "negative_binomial": lambda: NegativeBinomial(*shape),
    }
    if not isinstance(described, str) or described not in known:
        raise ValueError(
            f"likelihood must be one of {get_args(LikelihoodName)}, a Likelihood, a function from "
            f"the output to a distribution, a loss, or a mapping of these, not {described!r}."
        )
    return known[described]()


def _takes_targets(function: Callable[..., object]) -> bool:
    """Whether it needs a second argument, as a loss does and a distribution's class does not."""
    if isinstance(function, type):
        return False
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    needed = [
        p
        for p in signature.parameters.values()
        if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    return len(needed) == 2


def _flat(output: Tensor) -> Tensor:
    """A single column as a vector."""
    return output[:, 0] if output.shape[1:] == (1,) else torch.atleast_1d(output)
