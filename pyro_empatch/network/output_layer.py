"""Find a network's output layer, without data."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from .._core.foreign import parameter_table, pyro_samples, uncompiled
from .._core.tensors import Data
from .layers import is_norm

_HEAD_NAMES = {"classifier", "fc", "head", "heads", "lm_head", "out", "output", "score"}
_SHAPE_QUERIES = {"shape", "size", "dim", "ndim", "dtype", "device"}
_RESHAPES = {"squeeze", "unsqueeze", "view", "reshape", "flatten", "contiguous", "identity"}

_ADAPTER = re.compile(r"\.(lora_\w+|original_module)(\.|$)")
"""PEFT's additions to a layer, and the copy of a head that it no longer calls."""
_COPIES = re.compile(r"Squeeze|Unsqueeze|View|Reshape|Select|Slice|ToCopy|Clone|Permute|Transpose")

Output = str | nn.Module | Sequence[str | nn.Module]


def find_output_layers(net: nn.Module, output: Output | None, several: bool = False) -> list[str]:
    """The names of the output layers: those the user gave, else the only candidate."""
    modules = dict(net.named_modules())
    if output is not None:
        given = [output] if isinstance(output, str | nn.Module) else list(output)
        return [name for item in given for name in _layers_under(item, modules)]
    if (inner := _unwrapped(net)) is not net:
        prefix = next(name for name, module in modules.items() if module is inner)
        return [f"{prefix}.{name}".rstrip(".") for name in find_output_layers(inner, None, several)]
    candidates = [n for n, m in modules.items() if _mixes_features(m) and not _ADAPTER.search(n)]
    if len(candidates) <= 1:
        return candidates
    layers = _by_data_flow(net, candidates)
    if layers is None:
        layers = _by_convention(net, modules, candidates)
    if len(layers) != 1 and not (several and layers):
        options = layers or candidates[-4:]
        raise ValueError(
            f"The network's output layer is ambiguous: it could be any of {options}. "
            f"Name it, as in lift(..., output={options[-1]!r}); a list names several."
        )
    return layers


def _unwrapped(net: nn.Module) -> nn.Module:
    """The network inside ``torch.compile``'s wrapper or PEFT's."""
    inner = uncompiled(net)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner  # type: ignore[operator]


def _layers_under(item: str | nn.Module, modules: dict[str, nn.Module]) -> list[str]:
    root = modules.get(item) if isinstance(item, str) else item
    inside = set() if root is None else set(root.modules())
    names = [
        name for name, module in modules.items() if module in inside and parameter_table(module)
    ]
    if not names:
        known = [name for name, module in modules.items() if _mixes_features(module)]
        raise ValueError(
            f"output={item!r} is not a module of the network that has parameters. "
            f"The last layers with weights are {known[-4:]}."
        )
    return names


def _mixes_features(module: nn.Module) -> bool:
    if isinstance(module, torch.nn.utils.parametrize.ParametrizationList):
        return False  # It belongs to the layer above it.
    matrices = (p.dim() >= 2 for p in module.parameters(recurse=False))
    sampled = "weight" in pyro_samples(module)
    return (any(matrices) or sampled or _is_reparametrised(module)) and not is_norm(module)


def _is_reparametrised(module: nn.Module) -> bool:
    return torch.nn.utils.parametrize.is_parametrized(module, "weight")


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            is_norm(m)
            or _is_reparametrised(m)
            or any(_ADAPTER.search(f".{name}") for name, _ in m.named_children())
            or not any(True for _ in m.children())
            or super().is_leaf_module(m, module_qualified_name)
        )


def _graph_of(net: nn.Module) -> fx.Graph | None:
    """The network's traced graph, or None if its code cannot be traced."""
    try:
        # Tracing runs the user's code and may set attributes, so it gets a shell of its own.
        shell = copy.deepcopy(net, {id(p): p for p in net.parameters()}).eval()
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            return _LayerTracer().trace(shell)
    except Exception:
        return None


def last_operation(output: Tensor) -> str:
    """The name of the last operation that gave ``output`` its values, as autograd recorded it."""
    node = output.grad_fn
    while node is not None and _COPIES.search(node.name()):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0].lower()


def final_activation(net: nn.Module, key: str | int | None = None) -> str | None:
    """The same without data, if the code can be traced: of the output, or of its entry ``key``."""
    graph = _graph_of(net := _unwrapped(net))
    node: Data = None if graph is None else list(graph.nodes)[-1].args[0]
    if isinstance(node, Mapping):
        node = node.get(key, node.get("logits", node.get("out")) if key is None else None)
    elif isinstance(node, tuple | list) and isinstance(key, int):
        node = node[key] if key < len(node) else None
    while isinstance(node, fx.Node):
        kind = (
            type(net.get_submodule(str(node.target))) if node.op == "call_module" else node.target
        )
        name = str(getattr(kind, "__name__", kind)).lower()
        if name not in _RESHAPES or not node.args:
            return name
        node = node.args[0]
    return None


def _by_data_flow(net: nn.Module, candidates: list[str]) -> list[str] | None:
    """The layers nearest to the output in the traced graph."""
    if (graph := _graph_of(net)) is None:
        return None

    def layers_of(node: fx.Node) -> list[str]:
        if node.op == "call_module":
            return [c for c in candidates if f"{c}.".startswith(f"{node.target}.")]
        owners = (str(n.target).rpartition(".")[0] for n in node.all_input_nodes if _is_weight(n))
        return [owner for owner in owners if owner in candidates]

    nearest: set[str] = set()
    seen: set[fx.Node] = set()
    queue = [node for node in graph.nodes if node.op == "output"]
    while queue:
        node = queue.pop()
        asked = node.args[1] if node.target is getattr else node.target
        if node in seen or (node.op != "call_module" and asked in _SHAPE_QUERIES):
            continue
        seen.add(node)
        layers = layers_of(node)
        nearest.update(layers)
        if not layers:
            queue.extend(node.all_input_nodes)
    return [name for name in candidates if name in nearest]


def _is_weight(node: fx.Node) -> bool:
    """A parameter, or its transpose."""
    inputs = node.all_input_nodes
    return node.op == "get_attr" or (len(inputs) == 1 and inputs[0].op == "get_attr")


def _by_convention(
    net: nn.Module, modules: dict[str, nn.Module], candidates: list[str]
) -> list[str]:
    """What the network declares (timm, Hugging Face), or what its structure and names imply."""
    for method in ("get_classifier", "get_output_embeddings"):
        declared = getattr(net, method)() if hasattr(net, method) else None
        inside = set(declared.modules()) if isinstance(declared, nn.Module) else ()
        names = [name for name in candidates if modules[name] in inside][-1:]
        if names:
            return names
    if isinstance(net, nn.Sequential):
        last = candidates[-1].partition(".")[0]
        return [name for name in candidates if name.partition(".")[0] == last]
    # A head is trusted by name only if no other top-level linear layer could come after it.
    heads = [name for name in candidates if name.partition(".")[0] in _HEAD_NAMES]
    rivals = [
        name
        for name in candidates
        if isinstance(modules[name], nn.Linear) and "." not in name and name not in heads
    ]
    if hasattr(net, "base_model_prefix"):  # Hugging Face registers a task's head in order.
        return heads[-1:]
    last_in_sequence = {name.partition(".")[0]: name for name in heads}
    heads = [
        name
        for name in heads
        if name in last_in_sequence.values()
        or not isinstance(modules[name.partition(".")[0]], nn.Sequential)
    ]
    return heads + rivals
