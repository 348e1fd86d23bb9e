"""Try a network on a few rows, to choose the layers that are linearised and watched."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from ..._core.foreign import Convolution
from ..._core.targets import unwrap
from ..._core.tensors import Data, map_tensors
from ..._core.widening import centre_of, has_classes
from ..._family.curvature import Curvature, Products, Sketch
from ..._program.linearised import LinearisedProgram
from ...network.doubt import Linearisation, Route, untempered
from ...network.inputs import common_rows
from ...network.jacobians import NORMS, is_dense, layer_of, tokens, watched
from ...network.selection import Sites, list_weights, select_sites

Kind = Literal["auto", "low_rank", "kronecker"]
MOST_BACKWARD, MOST_OUTPUTS, MOST_INPUTS = 16, 4096, 8192
_ALL_PRODUCTS, _PATCH_PRODUCTS = {True: 2**19, False: 2**22}, 2**28
"""Multiplications in the dense layers for one row, times the outputs; by whether it has classes."""
_WIDEST, _MOST_WATCHED, _LEAST_RANK, _FEW_WEIGHTS = 2048, 5, 32, 512


@dataclass(frozen=True)
class Budget:
    """A low-rank scale's largest rank, its usual and largest size, and a watched layer's axes."""

    rank: int
    scalars: int
    most_scalars: int
    axes: int


class Survey:
    """What two small passes of the ``program``'s anchor show of ``size`` rows of inputs ``x``.

    ``calls`` has the last input and output of each known layer that treats the rows apart.
    """

    def __init__(self, program: LinearisedProgram, x: Data, size: int) -> None:
        self.program, self.runner = program, program.evaluation.runner
        modules, rows = self.runner.modules, common_rows(x) == size
        known = {n: m for n, m in modules.items() if is_dense(m) or type(m) in NORMS}
        self.weights = list_weights(program.model.net, self.runner.site_map.output_layers)
        odd: set[str] = set()
        for count in (2, 3) if rows else (None,):
            self.x = map_tensors(partial(_first, count), x) if rows else x
            seen: list[tuple[str, Tensor, Tensor]] = []
            with watched(known, lambda n, a, b, seen=seen: seen.append((n, a, b.clone()))):  # type: ignore[misc]
                output = program.look(self.x).output
            with program.evaluation.running():
                self.parts = program.head.parts(output, None)
                self.each = {s: unwrap(p.head(p.output)) for s, p in self.parts.items()}
            shape = next(iter(self.each.values())).batch_shape
            odd |= {name for name, a, _ in seen if not a.is_floating_point()}
            odd |= {name for name, a, _ in seen if a.shape[:1] != shape[:1] or a.dim() < 2}
        self.calls = {name: (a, b) for name, a, b in seen if name not in odd}
        self.products = sum(
            b[0].numel() * known[name].weight[0].numel()  # type: ignore[index]
            for name, _, b in seen
            if is_dense(known[name])
        )

    def watched_layers(self) -> list[str]:
        """A few dense layers, evenly spaced from the first to the last."""
        modules = self.runner.modules
        names = [n for n in self.calls if is_dense(modules[n]) and self.width(n) <= _WIDEST]
        places = torch.linspace(0, len(names) - 1, min(len(names), _MOST_WATCHED), device="cpu")
        return [names[int(place)] for place in places.round()]

    def width(self, name: str) -> int:
        return tokens(self.runner.modules[name], self.calls[name][0]).shape[2]

    def linearisation(self, site: str, sites: Sites, *, portable: bool) -> Linearisation | None:
        """The ``sites`` that can be linearised, or with ``"auto"`` the most that are affordable.

        If it is to be ``portable``, no gradient passes through a layer whose gradient ONNX lacks.
        """
        distribution, head = self.each[site], self.parts[site].head
        centre = untempered(distribution, head)
        width, last = centre[0].numel(), self._blocks("output")
        few = width <= MOST_BACKWARD and centre.dim() <= 2
        if sites == "auto":
            exotic = Convolution | nn.MultiheadAttention | nn.RNNBase
            plain = not any(isinstance(m, exotic) for m in self.runner.modules.values())
            plain &= all(a.dim() == 2 for a, _ in self.calls.values())
            cost, sites = width * self.products, "output"
            if few and not head.takes_probabilities and (plain or not portable):
                narrow = all(self._shape(block)[1] <= _WIDEST for block in self._blocks("all"))
                if cost <= _ALL_PRODUCTS[has_classes(distribution)] and narrow:
                    sites = "all"
                elif cost <= _PATCH_PRODUCTS and not has_classes(distribution):
                    sites = "patch"
            blocks = self._apart(site, self._blocks(sites), width) if sites != "output" else last
            blocks = blocks or last
        else:
            blocks = self._blocks(sites)
            if blocks != last and few and not head.takes_probabilities:
                blocks = self._apart(site, blocks, width)
            elif blocks != last:
                raise ValueError(
                    f"Hidden layers can be linearised for a network that gives at most "
                    f"{MOST_BACKWARD} logits or means for a row. Pass sites='output'."
                )
        if len(blocks) == 1 and blocks == last:
            outputs, inputs = self._shape(last[0])
            if outputs > MOST_OUTPUTS or inputs > MOST_INPUTS + 1:
                return None
            if route := self._route(last[0], distribution, centre):
                return Linearisation(last, route, outputs)
        return Linearisation(blocks, "backward", width) if few and blocks else None

    def _blocks(self, sites: Sites) -> list[list[str]]:
        try:
            chosen = select_sites(sites, self.weights)
        except ValueError:
            if sites not in ("output", "patch", "all"):
                raise
            chosen = []
        found: list[list[str]] = []
        for name in chosen:
            layer, _, key = name.rpartition(".")
            weight = self.weights[name]
            usable = layer in self.calls and key in ("weight", "bias") and len(weight.aliases) == 1
            if not (usable and weight.value.is_floating_point()):
                continue
            if is_dense(weight.module) and found and layer_of(found[-1]) == layer:
                found[-1].append(name)
            elif is_dense(weight.module) or weight.value.dim() == 1:
                found.append([name])
        return found

    def _shape(self, block: list[str]) -> tuple[int, int]:
        values = [self.weights[name].value for name in block]
        return len(values[0]), sum(value[0].numel() for value in values)

    def _apart(self, site: str, blocks: list[list[str]], width: int) -> list[list[str]]:
        """The blocks through which one row's output depends on that row alone, or none at all.

        Summing over rows gives every row's gradient in one backward pass only for those.
        """
        doubt, heads = self.program.doubt, self.program.doubt.heads
        doubt.heads = {site: Linearisation(blocks, "backward", width)}
        try:
            factors = self.program.look(self.x, rows=1).factors[site] if blocks else []
        except RuntimeError:  # It has no gradient, as with reentrant checkpoints.
            return []
        finally:
            doubt.heads = heads
        return [b for b, (_, g) in zip(blocks, factors, strict=True) if not g[:, 1:].any()]

    def _route(self, block: list[str], distribution: Distribution, centre: Tensor) -> Route | None:
        """How the output layer's outputs make the centre, if that is simple."""
        layer = self.runner.modules[layer_of(block)]
        made = tokens(layer, self.calls[layer_of(block)][1]).to(centre)
        if not (is_dense(layer) and block[0].endswith("weight")):
            return None
        many = centre.dim() == 2 and centre.shape[1] == made.shape[2] > MOST_BACKWARD
        otherwise: Route | None = "pooled" if many and has_classes(distribution) else None
        if made.numel() != centre.numel():
            return otherwise
        if isinstance(distribution, Categorical):
            made, centre = (t.log_softmax(-1).clamp_min(-60) for t in (made, centre))
        options: dict[Route, Tensor] = {"direct": made, "transposed": made.mT}
        margin = 1e-3 * (1 + centre.abs().max())
        close = (
            r for r, t in options.items() if (t.reshape_as(centre) - centre).abs().max() < margin
        )
        return next(close, otherwise)

    def curvature(self, site: str, plan: Linearisation, kind: Kind, budget: Budget) -> Curvature:
        """An empty sum for the blocks. A low rank suits regression, and a few weights."""
        values = (self.weights[block[0]].value.detach().float() for block in plan.blocks)
        units = [float(value.square().mean().sqrt()) or 0.1 for value in values]
        size = sum(rows * columns for rows, columns in map(self._shape, plan.blocks))
        rank = min(
            max(budget.scalars // size, _LEAST_RANK), budget.rank, budget.most_scalars // size
        )
        if kind == "low_rank" and plan.width <= MOST_BACKWARD and rank:
            plan.route = "backward" if centre_of(self.each[site]).dim() <= 2 else plan.route
        suits = rank >= _LEAST_RANK and (size <= _FEW_WEIGHTS or not has_classes(self.each[site]))
        if plan.route == "backward" and rank and (kind == "low_rank" or (kind == "auto" and suits)):
            return Sketch(units, min(rank, size))
        if kind == "low_rank":
            raise ValueError(
                f"A low-rank scale takes at most {MOST_BACKWARD} outputs and "
                f"{budget.most_scalars:,} weights. Pass scale='kronecker'."
            )
        if any(self._shape(block)[1] > MOST_INPUTS + 1 for block in plan.blocks):
            raise ValueError(f"A layer has more than {MOST_INPUTS:,} inputs. Pass other sites.")
        return Products(units)


def example_of(x: Data) -> Data:
    """The shape and type of each tensor in a row of ``x``, as JSON holds them; or None."""
    if isinstance(x, Tensor):
        return {"shape": list(x.shape[1:]), "dtype": str(x.dtype).removeprefix("torch.")}
    if common_rows(x) is None:
        return None
    if isinstance(x, Mapping):
        return {"named": {name: example_of(each) for name, each in x.items()}}
    return {"listed": [example_of(each) for each in x]}


def _first(count: int | None, tensor: Tensor) -> Tensor:
    return tensor[:count] if tensor.dim() else tensor
