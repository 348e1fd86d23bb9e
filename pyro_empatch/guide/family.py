"""Which family a model gets by default: the fixed σ if it is a network, and else the posterior."""

from collections.abc import Callable, Iterable

import torch
from pyro import poutine
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.processes import seeded
from .._core.tensors import Keywords, tensors_in
from .._core.vectorising import ResultMode
from .._program.arguments import Model
from ..network.lifted import WEIGHT_KEY
from ..network.store import undisturbed
from .inspection import Inspection

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv", "embedding")
_LAYERS = (*_PRODUCTS, "lstm", "gru", "rnn", "multi_head", "batch_norm", "layer_norm", "group_norm")
"""How the names of the functions start through which a layer applies its weights."""


def is_network(model: Model, inspection: Inspection, args: Arguments, kwargs: Keywords) -> bool:
    """Whether the model is lifted, or samples the weights of a torch module's hidden layer."""
    nodes = inspection.nodes
    if any(WEIGHT_KEY in node["infer"] for node in nodes.values()):
        return True
    if not inspection.in_modules:
        return False
    values = {name: node["value"] for name, node in nodes.items()}
    flow = _LayerFlow(values[name] for name in inspection.in_modules)
    with seeded(0), undisturbed(model), flow:
        poutine.condition(model, values)(*args, **kwargs)
    return flow.has_hidden_layer


class _LayerFlow(ResultMode):
    """Follows the outputs of layers whose weights are ``sampled``, to see if another takes them.

    Tensors are known by their memory, so that a view counts as its base.
    """

    def __init__(self, sampled: Iterable[Tensor]) -> None:
        super().__init__()
        self.sampled, self.activations = _by_memory(list(sampled)), dict[int, Tensor]()
        self.has_hidden_layer = False

    def seen(self, function: Callable[..., object], given: object, result: object) -> object:
        inputs = _by_memory(given)
        is_layer = function.__name__.strip("_").startswith(_LAYERS)
        is_sampled = is_layer and bool(inputs.keys() & self.sampled.keys())
        is_downstream = bool(inputs.keys() & self.activations.keys())
        has_parameters = is_layer and any(isinstance(t, nn.Parameter) for t in inputs.values())
        self.has_hidden_layer |= is_downstream and (is_sampled or has_parameters)
        if is_sampled or is_downstream:
            made = _by_memory(result)
            self.activations |= {key: made[key] for key in made.keys() - inputs.keys()}
        return result


def _by_memory(nest: object) -> dict[int, Tensor]:
    dense = (t for t in tensors_in(nest) if t.layout == torch.strided and t.numel())
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in dense}
