"""The ``sites`` argument: which parameters, or which latents, are meant."""

import difflib
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from .._core.foreign import parameter_table
from .layers import InputGain, is_norm

Role = Literal["gain", "shift", "input", "output", "bias", "factor", "other"]
Selector = str | type[nn.Module] | Callable[..., bool]
Sites = Selector | Iterable[Selector]

KEYWORDS = ("patch", "norm", "output", "all")


@dataclass(frozen=True)
class Weight:
    """A network's parameter, with the place it has there."""

    name: str
    module: nn.Module
    role: Role
    aliases: tuple[str, ...]

    @property
    def value(self) -> Tensor:
        return parameter_table(self.module)[self.name.rpartition(".")[2]]


def list_weights(net: nn.Module, output_layers: Sequence[str]) -> dict[str, Weight]:
    """Every parameter once, under its ``named_parameters()`` name; tied ones have aliases."""
    places: dict[Tensor, list[tuple[str, nn.Module, Role]]] = {}
    for layer, module in net.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            role = _role(
                module, attribute, layer.partition(".parametrizations")[0] in output_layers
            )
            name = f"{layer}.{attribute}" if layer else attribute
            places.setdefault(parameter, []).append((name, module, role))
    weights = {}
    for uses in places.values():
        name, module, role = uses[0]
        role = "output" if any(place[2] == "output" for place in uses) else role
        weights[name] = Weight(name, module, role, tuple(place[0] for place in uses))
    return weights


def _role(module: nn.Module, attribute: str, is_output: bool) -> Role:
    is_bias = attribute.startswith(("bias", "beta"))
    if is_output:
        return "output"
    if is_norm(module):
        return "shift" if is_bias else "gain"
    if isinstance(module, InputGain):
        return "input"
    return "bias" if is_bias else "other"


def as_selectors(sites: Sites) -> list[Selector]:
    if isinstance(sites, str) or callable(sites) or not isinstance(sites, Iterable):
        return [sites]
    return list(sites)


def select_sites(sites: Sites, candidates: Mapping[str, Weight | None]) -> list[str]:
    """The names that ``sites`` picks. Latents that are no network's weights map to ``None``."""
    chosen: set[str] = set()
    for selector in as_selectors(sites):
        matches = _matches(selector, candidates)
        if not matches:
            raise ValueError(_nothing_matches(selector, list(candidates)))
        chosen.update(matches)
    if not chosen:
        raise ValueError("sites is empty. Give at least one name, glob, module type or predicate.")
    return [name for name in candidates if name in chosen]


def _matches(selector: Selector, candidates: Mapping[str, Weight | None]) -> list[str]:
    weights = {name: weight for name, weight in candidates.items() if weight is not None}
    if selector == "all":
        return list(candidates)
    if isinstance(selector, str):
        if selector in KEYWORDS and weights:
            roles = _roles(selector, {weight.role for weight in weights.values()})
            return [name for name, weight in weights.items() if weight.role in roles]
        return [
            name
            for name, weight in candidates.items()
            if any(_name_matches(selector, n) for n in (weight.aliases if weight else (name,)))
        ]
    if isinstance(selector, type):
        return [name for name, weight in weights.items() if isinstance(weight.module, selector)]
    if callable(selector):
        count = _required_arguments(selector)
        return [name for name, w in candidates.items() if selector(*_offer(name, w)[:count])]
    raise TypeError(
        f"sites cannot hold {selector!r}. Use one of {KEYWORDS}, a name, a glob, "
        "a module type or a predicate."
    )


def _roles(keyword: str, present: set[Role]) -> set[str]:
    if keyword == "output":
        return {"output"}
    if keyword == "norm":
        return {"gain", "shift"}
    # Without normalisation layers, the hidden biases stand in for their shifts.
    return {"gain", "shift", "input", "output"} | (set() if "gain" in present else {"bias"})


def _name_matches(pattern: str, name: str) -> bool:
    return f"{name}.".startswith(f"{pattern}.") or fnmatch.fnmatchcase(name, pattern)


def _offer(name: str, weight: Weight | None) -> tuple[str, Tensor | None, nn.Module | None]:
    return (name, weight.value, weight.module) if weight else (name, None, None)


def _required_arguments(predicate: Callable[..., bool]) -> int:
    try:
        parameters = inspect.signature(predicate).parameters.values()
    except ValueError:
        return 1
    return max(
        1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    )


def _nothing_matches(selector: Selector, names: list[str]) -> str:
    near = []
    if isinstance(selector, str) and selector not in KEYWORDS:
        near = difflib.get_close_matches(selector, [*names, *KEYWORDS], n=3, cutoff=0.5)
    shown = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"Choose from {shown}."
    return f"sites={selector!r} matches nothing. {hint}"
