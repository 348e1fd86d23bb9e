"""Choose the layers that are linearised, the form of their GGN, and the OOD score's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from .._core.batches import Batch
from .._core.distributions import has_classes
from .._core.foreign import Convolution
from .._core.tensors import Json, Nest, first_rows_of
from ..network.inputs import common_rows
from ..network.selection import Sites, Weight, list_weights, select_sites
from .features import Watched
from .ggn import GGN, KFAC, LowRankGGN
from .jacobians import watched
from .layers import NORMS, is_dense, layer_of, tokens
from .linearisation import Linearisation, NetworkAtPoint, Route
from .widening import centre_of, untempered_centre

Structure = Literal["auto", "low_rank", "kronecker"]
MOST_BACKWARD, MOST_OUTPUTS, MOST_INPUTS = 16, 4096, 8192
"""The most outputs that get a backward pass each, and the largest output layer."""
_ALL_OF_A_CLASSIFIER, _ALL_OF_A_REGRESSION, _PATCH_OF_A_REGRESSION = 2**19, 2**22, 2**28
"""What is affordable, in the dense layers' multiplications for one row, times the outputs."""
_WIDEST, _MOST_FEATURE_LAYERS = 2048, 5
_LEAST_RANK, _FEW_WEIGHTS = 32, 512
_USUAL_WEIGHT = 0.1
"""The unit of a block whose weights are all zero."""


@dataclass(frozen=True)
class Budget:
    """A low-rank GGN's largest rank, and its usual and its largest number of scalars."""

    rank: int
    scalars: int
    most_scalars: int


@dataclass(frozen=True)
class LayerTrace:
    """What a small pass over the inputs ``x`` shows of a ``network``.

    ``calls`` has the last input and output of each known layer that treats the rows apart.
    """

    network: NetworkAtPoint
    x: Nest
    weights: Mapping[str, Weight]
    calls: Mapping[str, tuple[Tensor, Tensor]]
    distributions: Mapping[str, Distribution]
    multiplications: int

    def input_width(self, layer: str) -> int:
        return tokens(self.network.runner.modules[layer], self.calls[layer][0]).shape[2]

    def shape(self, block: Sequence[str]) -> tuple[int, int]:
        """The block's matrix, as outputs and inputs."""
        values = [self.weights[name].value for name in block]
        return len(values[0]), sum(value[0].numel() for value in values)


def trace_layers(network: NetworkAtPoint, batch: Batch) -> LayerTrace:
    """Run the network on two rows and on three, to see which layers have the rows first."""
    runner, (x, _) = network.runner, network.placed(batch.args)
    known = {n: m for n, m in runner.modules.items() if is_dense(m) or type(m) in NORMS}
    has_rows = common_rows(x) == batch.size
    calls: list[tuple[str, Tensor, Tensor]] = []
    unusable: set[str] = set()
    trials = [first_rows_of(x, 2), first_rows_of(x, 3)] if has_rows else [x]
    for few in trials:
        calls.clear()
        with watched(known, lambda name, given, made: calls.append((name, given, made.clone()))):
            output = network.with_jacobians(few, {}).output
        distributions = network.distributions(output)
        rows = next(iter(distributions.values())).batch_shape[:1]
        unusable |= {
            name
            for name, given, _ in calls
            if not given.is_floating_point() or given.shape[:1] != rows or given.dim() < 2
        }
    multiplications = sum(
        made[0].numel() * cast(Tensor, known[name].weight)[0].numel()
        for name, _, made in calls
        if is_dense(known[name])
    )
    usable = {name: (given, made) for name, given, made in calls if name not in unusable}
    weights = list_weights(runner.net, runner.site_map.output_layers)
    return LayerTrace(network, few, weights, usable, distributions, multiplications)


def select_watched(trace: LayerTrace) -> Watched:
    """A few dense layers for the OOD score, evenly spaced from the first to the last."""
    runner = trace.network.runner
    dense = (name for name in trace.calls if is_dense(runner.modules[name]))
    names = [name for name in dense if trace.input_width(name) <= _WIDEST]
    places = torch.linspace(0, len(names) - 1, min(len(names), _MOST_FEATURE_LAYERS), device="cpu")
    return Watched.of([names[int(i)] for i in places.round()], runner.net, trace.x)


def select_layers(
    trace: LayerTrace, site: str, sites: Sites, *, portable: bool
) -> Linearisation | None:
    """The ``sites`` that can be linearised, or with ``"auto"`` the most that are affordable.

    If it is to be ``portable``, no gradient passes through a layer whose gradient ONNX lacks.
    """
    distribution, head = trace.distributions[site], trace.network.likelihood.heads()[site]
    centre = untempered_centre(distribution, head)
    width, last = centre[0].numel(), _blocks(trace, "output")
    has_few_outputs = width <= MOST_BACKWARD and centre.dim() <= 2
    allows_hidden = has_few_outputs and not head.takes_probabilities
    if sites == "auto":
        blocks = last
        if allows_hidden and (not portable or _is_multilayer_perceptron(trace)):
            affordable = _affordable(trace, width, has_classes(distribution))
            if affordable != "output":
                blocks = _row_wise(trace, site, _blocks(trace, affordable), width) or last
    elif (blocks := _blocks(trace, sites)) != last:
        if not allows_hidden:
            raise ValueError(
                f"Hidden layers can be linearised for a network that gives at most "
                f"{MOST_BACKWARD} logits or means for a row. Pass sites='output'."
            )
        blocks = _row_wise(trace, site, blocks, width)
    if len(blocks) == 1 and blocks == last:
        outputs, inputs = trace.shape(last[0])
        if outputs > MOST_OUTPUTS or inputs > MOST_INPUTS + 1:
            return None
        if route := _output_route(trace, last[0], distribution, centre):
            return Linearisation(last, route, outputs)
    return Linearisation(blocks, "backward", width) if has_few_outputs and blocks else None


def _is_multilayer_perceptron(trace: LayerTrace) -> bool:
    others = Convolution | nn.MultiheadAttention | nn.RNNBase
    if any(isinstance(module, others) for module in trace.network.runner.modules.values()):
        return False
    return all(given.dim() == 2 for given, _ in trace.calls.values())


def _affordable(trace: LayerTrace, width: int, is_classifier: bool) -> str:
    cost = width * trace.multiplications
    is_narrow = all(trace.shape(block)[1] <= _WIDEST for block in _blocks(trace, "all"))
    if is_narrow and cost <= (_ALL_OF_A_CLASSIFIER if is_classifier else _ALL_OF_A_REGRESSION):
        return "all"
    return "patch" if cost <= _PATCH_OF_A_REGRESSION and not is_classifier else "output"


def _blocks(trace: LayerTrace, sites: Sites) -> list[list[str]]:
    """The usable weights among ``sites``, with a dense layer's weight and bias together."""
    try:
        chosen = select_sites(sites, trace.weights)
    except ValueError:
        if sites not in ("output", "patch", "all"):
            raise
        chosen = []
    blocks: list[list[str]] = []
    for name in chosen:
        layer, _, key = name.rpartition(".")
        weight = trace.weights[name]
        usable = layer in trace.calls and key in ("weight", "bias") and len(weight.aliases) == 1
        if not (usable and weight.value.is_floating_point()):
            continue
        if is_dense(weight.module) and blocks and layer_of(blocks[-1]) == layer:
            blocks[-1].append(name)
        elif is_dense(weight.module) or weight.value.dim() == 1:
            blocks.append([name])
    return blocks


def _row_wise(trace: LayerTrace, site: str, blocks: list[list[str]], width: int) -> list[list[str]]:
    """The blocks through which one row's output depends on that row alone, or none at all.

    Summing over rows gives every row's gradient in one backward pass only for those.
    """
    if not blocks:
        return []
    heads = {site: Linearisation(blocks, "backward", width)}
    try:
        jacobians = trace.network.with_jacobians(trace.x, heads, rows=1).jacobians[site]
    except RuntimeError:  # It has no gradient, as with reentrant checkpoints.
        return []
    pairs = zip(blocks, jacobians, strict=True)
    return [block for block, factors in pairs if not factors.gradients[:, 1:].any()]


def _output_route(
    trace: LayerTrace, block: Sequence[str], distribution: Distribution, centre: Tensor
) -> Route | None:
    """How the output layer's outputs make the centre, if that is simple."""
    layer = trace.network.runner.modules[layer_of(block)]
    made = tokens(layer, trace.calls[layer_of(block)][1]).to(centre)
    if not (is_dense(layer) and block[0].endswith("weight")):
        return None
    has_many = centre.dim() == 2 and centre.shape[1] == made.shape[2] > MOST_BACKWARD
    otherwise: Route | None = "pooled" if has_many and has_classes(distribution) else None
    if made.numel() != centre.numel():
        return otherwise
    if isinstance(distribution, Categorical):
        made, centre = (logits.log_softmax(-1).clamp_min(-60) for logits in (made, centre))
    candidates: dict[Route, Tensor] = {"direct": made, "transposed": made.mT}
    margin = 1e-3 * (1 + centre.abs().max())
    for route, candidate in candidates.items():
        if (candidate.reshape_as(centre) - centre).abs().max() < margin:
            return route
    return otherwise


def select_ggn(
    trace: LayerTrace, site: str, linearisation: Linearisation, structure: Structure, budget: Budget
) -> tuple[Linearisation, GGN]:
    """An empty GGN, with the linearisation that feeds it. A low rank suits a regression."""
    blocks, distribution = linearisation.blocks, trace.distributions[site]
    matrices = (trace.weights[block[0]].value.detach().float() for block in blocks)
    units = [float(matrix.square().mean().sqrt()) or _USUAL_WEIGHT for matrix in matrices]
    size = sum(outputs * inputs for outputs, inputs in map(trace.shape, blocks))
    rank = min(max(budget.scalars // size, _LEAST_RANK), budget.rank, budget.most_scalars // size)
    if structure == "low_rank":
        is_flat = linearisation.width <= MOST_BACKWARD and centre_of(distribution).dim() <= 2
        if not (rank and is_flat):
            raise ValueError(
                f"A low-rank GGN takes at most {MOST_BACKWARD} outputs and "
                f"{budget.most_scalars:,} weights. Pass scale='kronecker'."
            )
        return replace(linearisation, route="backward"), LowRankGGN(units, min(rank, size))
    suits = rank >= _LEAST_RANK and (size <= _FEW_WEIGHTS or not has_classes(distribution))
    if structure == "auto" and suits and linearisation.route == "backward":
        return linearisation, LowRankGGN(units, min(rank, size))
    if any(trace.shape(block)[1] > MOST_INPUTS + 1 for block in blocks):
        raise ValueError(f"A layer has more than {MOST_INPUTS:,} inputs. Pass other sites.")
    return linearisation, KFAC(units)


def example_of(x: Nest) -> Json:
    """The shape and type of each tensor in a row of ``x``, as JSON holds them; or None."""
    if isinstance(x, Tensor):
        return {"shape": list(x.shape[1:]), "dtype": str(x.dtype).removeprefix("torch.")}
    if x is None or common_rows(x) is None:
        return None
    if isinstance(x, Mapping):
        return {"named": {name: example_of(part) for name, part in x.items()}}
    return {"listed": [example_of(part) for part in x]}
