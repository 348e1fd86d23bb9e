"""What can be learned of a model and its data before the first step: faults, and what to scale."""

import math
from collections.abc import Collection

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.distributions import base_constraint
from .._core.foreign import is_deterministic
from .._core.processes import seeded
from .._core.tensors import Nest, count_rows, first_rows_of, map_tensors, tensors_in
from .._program.arguments import Model
from .._program.traces import FillMasked, is_data, is_enumerated, sample_nodes
from ..guide.inspection import given_subsamples
from ..network.inputs import common_rows
from ..network.layers import module_mode
from ..network.runner import Runner


def require_rows_first(runner: Runner, x: Nest) -> None:
    """Raise if the network reads its rows as a sequence, which shuffling would scramble."""

    def output(rows: Nest, seed: int) -> Tensor | None:
        with seeded(seed):
            returned = runner({}, rows)
        return next(tensors_in(getattr(returned, "logits", returned)), None)

    count = min(common_rows(x) or 0, 6)
    if count < 3:
        return
    x = first_rows_of(x, count)
    plain, turned = output(x, 0), output(map_tensors(lambda t: t.flip(0) if t.dim() else t, x), 0)
    if (
        plain is None
        or turned is None
        or plain.shape[:1] != (count,)
        or not plain.is_floating_point()
    ):
        return
    rounding = 100 * torch.finfo(runner.placement.dtype or plain.dtype).eps * plain.abs().max()
    moved = (turned.flip(0) - plain).abs().max() > 0.05 * plain.std(0).max() + rounding
    if moved and (again := output(x, 1)) is not None and torch.equal(plain, again):  # Not random.
        raise ValueError(
            "The network's output for a row depends on the rows before it, so the data's first "
            "dimension is a sequence, which fit would shuffle. Put the batch first, as with "
            "batch_first=True, or pass a list of whole batches."
        )


def refuse_local_latents(trace: poutine.Trace, batch_rows: int) -> None:
    nodes = sample_nodes(trace)
    frames = (f for node in filter(is_data, nodes.values()) for f in node["cond_indep_stack"])
    row_plates = {frame.name for frame in frames if frame.size == batch_rows}
    for name, node in nodes.items():
        row_frames = [f for f in node["cond_indep_stack"] if f.name in row_plates]
        fitted = not node["is_observed"] and not node["infer"].get("enumerate")
        if row_frames and fitted and row_frames[0].full_size in (None, row_frames[0].size):
            raise ValueError(
                f"The latent {name!r} has a value for each row, which shuffled minibatches would "
                "mix up. Leave batch_size out, and subsample in the plate, with create_plates."
            )


def require_same_subsamples(model: Model, args: Arguments, guide_trace: poutine.Trace) -> None:
    drawn = {
        name: node["value"] for name, node in guide_trace.nodes.items() if site_is_subsample(node)
    }
    if not drawn:
        return
    for name, rows in given_subsamples(model, args, {}).items():
        if name in drawn and not torch.equal(rows.cpu(), drawn[name].cpu()):
            raise ValueError(
                f"The model gives the plate {name!r} its own subsample, and the guide takes "
                "other rows. Give the guide a create_plates that makes the same plate."
            )


def refuse_dependent_supports(trace: poutine.Trace) -> None:
    """Raise if a latent's bounds move with something that is learned."""
    for name, node in sample_nodes(trace).items():
        support = None if node["is_observed"] else base_constraint(node["fn"].support)
        if any(bound.requires_grad for bound in tensors_in(getattr(support, "__dict__", {}))):
            raise ValueError(
                f"The support of {name!r} depends on another latent, but a guide reads it only "
                "once. Reparameterise it, as a draw with fixed bounds that is then stretched."
            )


def refuse_idle_layers(
    trace: poutine.Trace, called: Collection[nn.Module], trained: Collection[Tensor]
) -> None:
    """Raise for a layer on which the likelihood depends, but which Pyro does not know."""
    known = set(trained)
    idle = {p: m for m in called for p in m.parameters(False) if p.requires_grad and p not in known}
    terms = [
        n["fn"].log_prob(n["value"]).sum() for n in filter(is_data, sample_nodes(trace).values())
    ]
    terms = [term for term in terms if term.requires_grad]
    if idle and terms:
        gradients = torch.autograd.grad(terms, list(idle), allow_unused=True)
        if used := [
            m for m, grad in zip(idle.values(), gradients, strict=True) if grad is not None
        ]:
            raise ValueError(
                f"The model calls {used[0]!r:.80}, which is not trained. Register it with "
                "pyro.module, or call requires_grad_(False) on it if it is meant to stay."
            )


def has_nan(args: Arguments) -> bool:
    return any(t.is_floating_point() and not t.isfinite().all() for t in tensors_in(args))


class Rescale(Messenger):
    def __init__(self, sites: set[str], factor: float) -> None:
        self.sites, self.factor = sites, factor

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.sites:
            msg["scale"] = msg["scale"] * self.factor


@torch.no_grad()
def sites_to_scale(model: Model, trace: poutine.Trace, args: Arguments, num_rows: int) -> set[str]:
    """The sites whose weight doubles when the batch is given twice, and so is only the batch's."""
    nodes, rows = sample_nodes(trace), count_rows(args)
    latents = {name: node["value"] for name, node in nodes.items() if not node["is_observed"]}
    overall = min((_mean_scale(nodes[name]) for name in latents), default=1.0)
    twice, sites = _with_batch_twice(model, latents, args), set()
    for name, node in nodes.items():
        frames = node["cond_indep_stack"]
        subsampled = any(f.size == rows and f.full_size not in (None, rows) for f in frames)
        if not (node["is_observed"] or is_enumerated(node)) or is_deterministic(node) or subsampled:
            continue
        once = _total(node)
        if node["is_observed"] and name in twice and abs(once) > 1e-6:
            grows = abs(twice[name] / once - 1) > 0.5
        else:
            grows = rows in (*(frame.size for frame in frames), *node["value"].shape[:1])
        weight = _mean_scale(node) / overall
        if not grows or (weight > 1 and math.isclose(weight, num_rows / rows, rel_tol=0.1)):
            continue
        if weight <= 1 or isinstance(node["scale"], torch.Tensor):
            sites.add(name)
        else:
            raise ValueError(
                f"The model gives {name!r} a scale of {weight:g}, but a batch is {rows} of "
                f"{num_rows} rows. If that stands for the whole data, leave it out. If it is a "
                "weight, also write the plate as pyro.plate(name, N, subsample_size=len(batch))."
            )
    return sites


def _with_batch_twice(
    model: Model, latents: dict[str, torch.Tensor], args: Arguments
) -> dict[str, float]:
    doubled = map_tensors(lambda t: torch.cat([t, t]) if t.dim() else t, args)
    try:
        with poutine.block(), module_mode(model, training=False), FillMasked():
            trace = poutine.trace(poutine.condition(model, latents)).get_trace(*doubled)
        return {name: _total(node) for name, node in sample_nodes(trace).items()}
    except (ValueError, RuntimeError, IndexError, AssertionError):  # It has latents for each row.
        return {}


def _total(node: Message) -> float:
    terms = node["fn"].log_prob(node["value"]) * node["scale"]
    return float((terms if node["mask"] is None else terms * node["mask"]).sum())


def _mean_scale(node: Message) -> float:
    return float(torch.as_tensor(node["scale"]).float().mean())
