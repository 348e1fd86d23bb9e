"""The likelihood that a user's description stands for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.tensors import Data, as_tensors
from .likelihood import Heads, Likelihood
from .likelihoods import (
    Bernoulli,
    Categorical,
    Custom,
    Heteroscedastic,
    Labels,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)
from .loss import Loss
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
                value, columns = _by_label(name, value)
                value = torch.as_tensor(as_tensors(value)).to(torch.get_default_dtype())
                if not (value >= 0).all():
                    raise ValueError(f"{name} must not be negative or NaN, but is {value}.")
            for head in affected:
                setattr(head, name, value)
                if name == "pos_weight" and isinstance(head, Bernoulli):
                    head.weighted_columns = columns


def _by_label(option: str, weights: Data) -> tuple[Data, list[str] | None]:
    """Weights in the order of their numbers; or in their own, with the columns that they name."""
    if not (isinstance(weights, Mapping) or hasattr(weights, "iloc")):
        return weights, None
    named = dict(weights.items())
    if named.keys() == set(range(len(named))):
        return [float(named[label]) for label in sorted(named)], None
    if option == "pos_weight" and all(isinstance(label, str) for label in named):
        return [float(weight) for weight in named.values()], list(named)
    raise ValueError(
        f"The index of {option} is {list(named)[:6]}, but the classes are numbered from 0. Give a "
        "weight for each number, or an array in their order."
    )


def make_likelihood(
    described: Described, net: nn.Module, layers: Sequence[str], options: LabelOptions
) -> Likelihood:
    """The likelihood that ``described`` stands for, given the names of the output ``layers``."""
    likelihood: Likelihood
    by_key: dict[str | int | None, Likelihood]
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
        by_key = {key: head for key, (head, _) in heads.items()}
    else:
        by_key = {None: (likelihood := _single(described, net, layers, options.class_dim))}
    for output_key, head in by_key.items():
        if isinstance(head, Labels) and final_activation(net, output_key) == head.activation:
            head.takes_probabilities = True
    options.apply(list(likelihood.heads().values()))
    return likelihood


def _single(described: Single, net: nn.Module, layers: Sequence[str], class_dim: int) -> Likelihood:
    layer = net.get_submodule(layers[0]) if len(layers) == 1 else None
    shape: tuple[int, int] = getattr(layer, "out_features", 1), -1
    shape = (channels, 1) if (channels := getattr(layer, "out_channels", None)) else shape
    head = described if isinstance(described, Likelihood) else _made(described, shape, class_dim)
    head.channels = channels
    return head


def _made(described: Single, shape: tuple[int, int], class_dim: int) -> Likelihood:
    """``shape`` is the number of the output layer's units, and their dimension."""
    if callable(described):
        return Loss(described) if _takes_targets(described) else Custom(described)  # type: ignore[arg-type]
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
