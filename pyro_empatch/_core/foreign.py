"""Every use of Pyro's and torch's private API. ``tests/core/test_foreign.py`` pins each one."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, MaskedDistribution, hmm
from pyro.infer import ELBO, discrete
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.ops.einsum import torch_log
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import Message, effectful
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.substitute_messenger import SubstituteMessenger
from torch import Tensor, nn
from torch.distributions import constraints, dirichlet

from .simplifying import simplified

BatchNorm = nn.modules.batchnorm._BatchNorm
TrackingNorm = nn.modules.batchnorm._NormBase
Convolution = nn.modules.conv._ConvNd
T = TypeVar("T")
Table = dict[str, Tensor]
"""A module's own parameters or buffers. An entry may be None."""
Place = tuple[dict[str, Any], str]
Swaps = Sequence[tuple[Place, object]]
"""Values to put in a module's tables, or in place of them, for the length of one call."""
PARAMETERS = "_parameters"
"""Where a module keeps its ``parameter_table``."""


def parameter_table(module: nn.Module) -> Table:
    return module._parameters  # type: ignore[return-value]


def buffer_table(module: nn.Module) -> Table:
    return module._buffers  # type: ignore[return-value]


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


@contextmanager
def forward_hooks(module: nn.Module, hook: Callable[..., Tensor | None]) -> Iterator[None]:
    """A forward hook, ahead of the others. Dynamo cannot follow ``register_forward_hook``."""
    kept = module._forward_hooks
    module._forward_hooks = OrderedDict([(-1 - len(kept), hook), *kept.items()])
    try:
        yield
    finally:
        module._forward_hooks = kept


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def hook_swaps(
    module: nn.Module, before: Callable[..., object], after: Callable[..., object]
) -> Swaps:
    """What adds two forward hooks, both nearer to ``forward`` than the module's own."""
    attributes = vars(module)
    return [
        (
            (attributes, "_forward_pre_hooks"),
            OrderedDict({**module._forward_pre_hooks, -1: before}),
        ),
        ((attributes, "_forward_hooks"), OrderedDict({-(2**31): after, **module._forward_hooks})),
    ]


def recompute_saved_input(output: Tensor, given: Tensor, recompute: Callable[[], Tensor]) -> None:
    """Have a convolution's backward pass ``recompute`` its input, rather than keep it."""
    identity = given.data_ptr(), given.shape

    def pack(saved: Tensor) -> Tensor | None:  # Padding or autocast may have made another.
        return None if (saved.data_ptr(), saved.shape) == identity else saved.detach()

    def unpack(kept: Tensor | None) -> Tensor:
        return recompute() if kept is None else kept

    if (saved := getattr(output.grad_fn, "_raw_saved_input", None)) is not None:
        with suppress(RuntimeError):  # It has such hooks already, as under checkpointing.
            saved.register_hooks(pack, unpack)


def graph_of(function: Callable[..., Sequence[Tensor]], example: object) -> nn.Module:
    """The function as torch's core operations, backward passes included, for inputs of any size."""
    from torch.fx.experimental.proxy_tensor import make_fx

    table = dict(torch._decomp.core_aten_decompositions())
    return make_fx(function, table, "symbolic", _allow_non_fake_inputs=True)(example)


def plain_attributes(module: nn.Module) -> list[object]:
    """What a module holds besides its tensors and children, its forward hooks included."""
    return [value for key, value in vars(module).items() if key not in _TABLES]


_TABLES = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}


def shell_of(module: nn.Module, made: dict[nn.Module, nn.Module]) -> nn.Module:
    """The module tree in evaluation mode, with tables of its own that hold the same tensors."""
    if module not in made:
        made[module] = twin = object.__new__(type(module))
        vars(twin).update(vars(module), training=False)
        for key in ("_parameters", "_buffers", "_forward_hooks", "_modules"):
            vars(twin)[key] = vars(module)[key].copy()
        twin._modules.update({key: shell_of(child, made) for key, child in children(module)})
    return made[module]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children, each under every one of its names."""
    return [(key, child) for key, child in module._modules.items() if child is not None]


def leave_out_of_ddp(module: nn.Module, names: list[str]) -> None:
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def is_traced() -> bool:
    """Whether a compiler, a tracer or ``torch.func`` is recording, and so wants plain torch."""
    recording = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return recording or torch._C._are_functorch_transforms_active()


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors))


def foreach_add(targets: Sequence[Tensor], terms: Sequence[Tensor], alpha: float) -> None:
    torch._foreach_add_(list(targets), list(terms), alpha=alpha)


def foreach_lerp(tensors: Sequence[Tensor], ends: Sequence[Tensor], share: float) -> None:
    torch._foreach_lerp_(list(tensors), list(ends), share)


def differences(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> Sequence[Tensor]:
    if is_traced():
        return [tensor - other for tensor, other in zip(tensors, others, strict=True)]
    return torch._foreach_sub(list(tensors), list(others))


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, call this when the pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def supplied_values() -> dict[str, Tensor]:
    """What the active ``replay``, ``condition`` and ``substitute`` handlers hold for sites."""
    values: dict[str, Tensor] = {}
    for handler in poutine.runtime._PYRO_STACK:
        source = None
        if isinstance(handler, ReplayMessenger):
            source = handler.trace
        elif isinstance(handler, ConditionMessenger | SubstituteMessenger):
            source = handler.data
        if isinstance(source, poutine.Trace):
            source = {name: node.get("value") for name, node in source.nodes.items()}
        values.update(source or {})
    return values


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def stored_params() -> Table:
    """Pyro's global store: the unconstrained tensors by name."""
    return pyro.get_param_store()._params


def constraint_table() -> dict[str, object]:
    return pyro.get_param_store()._constraints


def store_param(name: str, tensor: Tensor | None) -> None:
    """Put this very tensor in the store, where ``pyro.param`` might copy it; None removes it."""
    store = pyro.get_param_store()
    store._param_to_name.pop(store._params.pop(name, None), None)
    if tensor is None:
        store._constraints.pop(name, None)
    else:
        store._params[name], store._param_to_name[tensor] = tensor, name
        store._constraints.setdefault(name, constraints.real)


@effectful(type="param")
def _param(full_name: str, value: Tensor, event_dim: None = None, name: str = "") -> Tensor:
    return value


def param_statement(name: str, parameter: Tensor) -> None:
    """Show ``SVI`` a parameter. ``pyro.param`` would leave it a weakref that stops pickling."""
    alias = parameter.detach()
    alias.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]
    _param(name, alias, event_dim=None, name=name)


@contextmanager
def params_hidden(modules: Sequence[PyroModule]) -> Iterator[None]:
    """Keep ``PyroModule``s out of the store, where networks with like names would share weights."""
    for module in modules:  # One that was built in the global mode has no local store yet.
        vars(module._pyro_context).setdefault("param_state", {"params": {}, "constraints": {}})
    with pyro.settings.context(module_local_params=True), poutine.block(hide_types=["param"]):
        yield


def pyro_samples(module: nn.Module) -> Mapping[str, object]:
    """A module's ``PyroSample`` attributes."""
    return vars(module).get("_pyro_samples", {})


def make_plain(module: PyroModule, values: Mapping[str, Tensor]) -> list[str]:
    """Turn ``PyroSample`` attributes into parameters, and undo ``to_pyro_module_``.

    It returns the sites that ``values`` lack.
    """
    lacking = []
    for attribute in list(module._pyro_samples):
        name = f"{module._pyro_name}.{attribute}".lstrip(".")
        if name in values:
            del module._pyro_samples[attribute]
            module._parameters[attribute] = nn.Parameter(values[name].detach().clone())
        else:
            lacking.append(name)
    original = type(module).__bases__[0]
    converted = type(module).__name__ == f"Pyro{original.__name__}"
    if converted and not module._pyro_params and not module._pyro_samples:
        module.__class__ = original
        for key in [key for key in vars(module) if key.startswith("_pyro_")]:
            del vars(module)[key]
    return lacking


def rename_guide(guide: AutoGuide, fresh: Callable[[str], str], *, again: bool = False) -> None:
    """Give an autoguide's parameters a new prefix, if it still has its class's, or ``again``."""
    old = guide._pyro_name
    if again or old == type(guide).__name__:
        new = fresh(type(guide).__name__)
        for module in guide.modules():
            if isinstance(module, PyroModule) and module._pyro_name.startswith(old):
                module._pyro_name = new + module._pyro_name.removeprefix(old)


def set_prototype(guide: AutoGuide, nodes: Mapping[str, Message]) -> None:
    """Give a guide a prototype trace of names and plates alone, where Pyro's would keep data."""
    guide._prototype_frames = {f.name: f for n in nodes.values() for f in n["cond_indep_stack"]}
    trace = poutine.Trace()
    for name, node in nodes.items():
        kept = {key: node[key] for key in ("type", "name", "is_observed", "cond_indep_stack")}
        trace.add_node(name, **kept, infer={})
    guide.prototype_trace = trace


def set_model(guide: AutoGuide, model: Callable[..., object]) -> None:
    guide._model = (model,)


def create_plates(guide: AutoGuide, /, *args: object, **kwargs: object) -> dict[str, pyro.plate]:
    return guide._create_plates(*args, **kwargs)


def guide_state(guide: AutoGuide, *, with_model: bool = True) -> dict[str, object]:
    """What to copy or pickle. ``AutoGuide.__getstate__`` drops the model from the live guide."""
    state: dict[str, object] = {**nn.Module.__getstate__(guide), "master": None, "plates": {}}
    return state if with_model else state | {"_model": (None,)}


def is_deterministic(node: Message) -> bool:
    """Whether a site is from ``pyro.deterministic``, or is what a reparameteriser leaves of one."""
    fn = node["fn"]
    masked = isinstance(fn, MaskedDistribution) and fn._mask is False
    return bool(node["infer"].get("_deterministic")) or (masked and isinstance(fn.base_dist, Delta))


def mask_of(node: Message) -> Tensor | bool | None:
    """A site's mask, from ``poutine.mask`` and from its distribution's ``mask`` together."""
    inner = node["fn"]._mask if isinstance(node["fn"], MaskedDistribution) else None
    return (
        node["mask"] if inner is None else inner if node["mask"] is None else inner & node["mask"]
    )


def _outermost(model: Callable[..., object]) -> tuple[Messenger | None, Callable[..., object]]:
    """The ``poutine`` handler that wraps a model, if any does, and what is inside it."""
    if isinstance(model, partial) and model.args and isinstance(model.args[0], Messenger):
        return model.args[0], model.args[1]
    if isinstance(getattr(model, "__dict__", {}).get("msngr"), Messenger):
        return vars(model)["msngr"], vars(model)["fn"]
    if isinstance(model, partial) and isinstance(model.func, partial) and not model.args:
        handler, inner = _outermost(model.func)
        return (None, model) if handler is None else (handler, inner)
    return None, model


def without_handlers(model: Callable[..., object]) -> Callable[..., object]:
    """The callable inside any ``poutine`` wrappers."""
    handler, inner = _outermost(model)
    return model if handler is None else without_handlers(inner)


def without_blocks(model: Callable[..., object]) -> Callable[..., object]:
    """The callable inside any ``poutine.block`` that wraps it last."""
    handler, inner = _outermost(model)
    return without_blocks(inner) if isinstance(handler, BlockMessenger) else model


def loss_and_trace(
    elbo: ELBO, model: Callable[..., object], guide: Callable[..., object], args: Sequence[object]
) -> tuple[Tensor, poutine.Trace]:
    """``differentiable_loss`` for one particle, with the model's trace that it would discard."""
    trace, guide_trace = elbo._get_trace(model, guide, args, {})
    loss, surrogate = elbo._differentiable_loss_particle(trace, guide_trace)
    return loss + (surrogate - torch.as_tensor(surrogate).detach()), trace


@contextmanager
def vectorised_enumeration() -> Iterator[None]:
    """Let vmap run Pyro's sum-product, whose logarithm is an old-style autograd function."""
    original = torch_log.safe_log
    torch_log.safe_log = hmm.safe_log = lambda x: x.clamp_min(torch.finfo(x.dtype).tiny).log()
    try:
        yield
    finally:
        torch_log.safe_log = hmm.safe_log = original


@contextmanager
def vectorised_dirichlet() -> Iterator[None]:
    """Let vmap draw from Beta and Dirichlet distributions, which use an old-style function too."""
    original = dirichlet._Dirichlet

    def apply(concentration: Tensor) -> Tensor:
        is_mapped = torch._C._are_functorch_transforms_active()
        return (torch._sample_dirichlet if is_mapped else original.apply)(concentration)

    dirichlet._Dirichlet = SimpleNamespace(apply=apply)  # type: ignore[assignment, misc]
    try:
        yield
    finally:
        dirichlet._Dirichlet = original  # type: ignore[misc]


def uncompiled(net: nn.Module) -> nn.Module:
    """The network inside ``torch.compile``'s wrapper, if it has one."""
    return dict(children(net)).get("_orig_mod", net)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def copy_with_guides(pair: T, memo: dict[int, object], fresh: Callable[[str], str]) -> T:
    """A deep copy in which Pyro's autoguides, and the originals, keep their models.

    The copies get ``fresh`` names, or they would read the originals' parameters from the store.
    """
    roots = [part for part in cast(Sequence[object], pair) if isinstance(part, nn.Module)]
    guides = [
        module for root in roots for module in root.modules() if isinstance(module, AutoGuide)
    ]
    held = [(guide, guide._model, guide.master) for guide in guides]
    try:
        twin = copy.deepcopy(pair, memo)
    finally:
        for guide, model, master in held:
            guide._model, guide.master = model, master
    for guide, model, master in held:
        other = cast(AutoGuide, memo[id(guide)])
        other._model = copy.deepcopy(model, memo)
        other.master = master and weakref.ref(memo[id(master())])
        if master is None:
            rename_guide(other, fresh, again=True)
    return twin


@contextmanager
def whole_plates(lengths: Collection[int]) -> Iterator[None]:
    """Let plates that would draw a random subsample take all of their rows.

    One that has the size of the data's ``lengths`` only scales a batch up, and stays as it is.
    """
    original = SubsampleMessenger._subsample

    def whole(
        name: str, size: int | None, part: int | None, rows: Tensor | None, *rest: object
    ) -> object:
        scales = part in lengths and size not in lengths
        return original(name, size, part if rows is not None or scales else None, rows, *rest)

    SubsampleMessenger._subsample = staticmethod(whole)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(original)


def recording(
    function: Callable[[Tensor], Sequence[Tensor]], example: Tensor
) -> Callable[[Tensor], Sequence[Tensor]]:
    """``function`` as the operations that it runs on ``example``, backward passes included.

    A record drops the checks by which linear algebra raises. So their error codes follow the
    function's own outputs, and any that is not zero is a failure.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, _error_on_data_dependent_ops=False)(example)
    _return_failures(graph.graph)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    with suppress(RuntimeError), torch.no_grad():
        graph = simplified(graph, example)
    # The faster interpreter refuses some graphs, and torch means to remove it.
    with suppress(AttributeError, RuntimeError), torch.no_grad():
        traced = torch.jit.trace(lambda x: graph.forward(x), example, check_trace=False)
        return torch.jit.optimized_execution(False)(traced)
    return graph


def _return_failures(graph: torch.fx.Graph) -> None:
    checks = [n for n in graph.nodes if n.target is torch.ops.aten._linalg_check_errors.default]
    output = next(node for node in graph.nodes if node.op == "output")
    output.args = ((*output.args[0], *(check.args[0] for check in checks)),)
    for check in checks:
        graph.erase_node(check)


def posterior_of_discretes(model: Callable[[], object], enumerated: poutine.Trace) -> poutine.Trace:
    """The model's trace with its discrete latents drawn given the rest of an ``enumerated`` one."""
    enumerated = poutine.util.prune_subsample_sites(enumerated)
    enumerated.compute_log_prob()
    enumerated.pack_tensors()
    with poutine.trace() as drawn:
        discrete._sample_posterior_from_trace(model, enumerated, 1, False)
    return drawn.trace
