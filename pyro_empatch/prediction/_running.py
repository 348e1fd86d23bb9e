"""Run a model on each draw, and return the distribution that it predicts."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from .._data.seeding import seeded
from .._data.tensors import tensors_in
from ..guide._sites import is_data
from ..network import LiftedModel
from ..network._calling import Model, placement_of, signature_of
from ..network._lifted import OBSERVED
from ..network._likelihoods import unwrap
from ..network._modes import module_mode
from ._draws import Sample, members_of, runs_directly
from ._shortcut import OutputShortcut

_MODEL_SEED = 2**40


@contextmanager
def predicting(model: Model, guide: Any) -> Iterator[None]:
    """Evaluation mode without gradients, for every network involved."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for pair in members_of(model, guide):
            for part in pair:
                if part is pair[0] or isinstance(part, nn.Module):
                    stack.enter_context(module_mode(part, training=False))
        yield


def with_missing_arguments(model: Model, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add ``None`` for the targets, if the model has no default for them."""
    try:
        signature_of(model).bind(*args)
    except TypeError:
        return (*args, None)
    return args


def trace_model(sample: Sample, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The model's trace with the draw's values in place."""
    model = sample.model
    if sample.trace is None:
        model = poutine.condition(model, dict(sample.values))
    else:
        model = poutine.replay(model, trace=sample.trace)
    with seeded(sample.seed + _MODEL_SEED), poutine.block():
        trace = poutine.trace(model).get_trace(*args, **kwargs)
    lengths = {len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.dim()}
    for node in data_nodes(trace, sample).values():
        for frame in node["cond_indep_stack"]:
            if frame.full_size in lengths and frame.size not in lengths:
                raise ValueError(
                    f"The plate {frame.name!r} takes a random {frame.size} of its "
                    f"{frame.full_size} rows, so the predictions would not line up with the data. "
                    "Pass a version of the model that does not subsample."
                )
    return trace


def data_nodes(trace: Any, sample: Sample) -> dict[str, Any]:
    """The sites that observe data, or would if they were given any."""
    sites = {
        name: node
        for name, node in trace.nodes.items()
        if node["type"] == "sample" and not site_is_subsample(node) and name not in sample.values
    }
    observed = {name: node for name, node in sites.items() if is_data(node)}
    return observed or {name: node for name, node in sites.items() if not node["is_observed"]}


def predictive(
    samples: Iterable[Sample], args: tuple[Any, ...], site: str | None = None
) -> Iterator[tuple[Sample, Any, Tensor | None]]:
    """Each draw, its distribution over the targets with the rows first, and any targets given."""
    shortcut: OutputShortcut | None = None
    for sample in samples:
        model = sample.model
        args = placement_of(model)(args)
        if not runs_directly(model):
            yield sample, *_from_trace(sample, args, site)
            continue
        assert isinstance(model, LiftedModel)
        if shortcut is None or shortcut.model is not model or shortcut.member != sample.member:
            shortcut = OutputShortcut(model, sample.member)
        distribution = model.likelihood(shortcut.run(sample, args[0]))
        y = args[1] if len(args) > 1 else None
        yield (
            sample,
            unwrap(distribution),
            y if y is None else model.likelihood.targets(y, distribution),
        )


def _from_trace(
    sample: Sample, args: tuple[Any, ...], site: str | None
) -> tuple[Any, Tensor | None]:
    nodes = data_nodes(trace_model(sample, args, {}), sample)
    if site is None and (len(nodes) == 1 or OBSERVED in nodes):
        site = OBSERVED if OBSERVED in nodes else next(iter(nodes))
    if site not in nodes:
        raise ValueError(
            f"Say which site to predict with site=. The model's data sites are {list(nodes)}."
        )
    node = nodes[site]
    if node["mask"] is not None:
        raise ValueError(f"The site {site!r} is masked. Pass only the rows that are observed.")
    y = node["value"] if node["is_observed"] else None
    return row_distribution(node), y


def row_distribution(node: Any) -> Any:
    """A data site's distribution with one batch entry for each value, never broadcast to more."""
    base = unwrap(node["fn"])
    shape = node["value"].shape[: node["value"].dim() - len(base.event_shape)]
    pairs = zip_longest(reversed(shape), reversed(base.batch_shape), fillvalue=1)
    if any(predicted not in (1, given) for given, predicted in pairs):
        raise ValueError(
            f"The site {node['name']!r} observes shape {tuple(shape)} under a distribution of "
            f"shape {tuple(base.batch_shape)}, so the lengths differ or each target would count "
            "many times. Give both the same shape."
        )
    shape = torch.broadcast_shapes(shape, base.batch_shape, (1,))
    return base if base.batch_shape == shape else base.expand(shape)
