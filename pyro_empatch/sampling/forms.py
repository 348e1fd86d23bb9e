"""The form of a model that chains can move in, and its draws as those of the model itself.

In that form every latent is continuous and has a fixed support. Discrete ones are summed out, and
one whose support moves, or is misstated, is replaced by its unconstrained value.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import sum_rightmost
from pyro.infer import config_enumerate
from pyro.infer.autoguide.initialization import init_to_uniform
from pyro.infer.reparam.reparam import Reparam, ReparamMessage, ReparamResult
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints
from torch.distributions.transforms import ComposeTransform, IndependentTransform, Transform

from .._core.batches import Arguments
from .._core.distributions import base_constraint, support_of
from .._core.foreign import posterior_of_discretes, whole_plates
from .._core.processes import seeded, shared_seed
from .._core.targets import unwrap
from .._core.tensors import Keywords, lengths_in
from .._program.arguments import Model
from .._program.batching import Variables, run_together
from .._program.direct import runs_directly
from .._program.program import Program, Sample
from .._program.traces import (
    FillMasked,
    Given,
    is_data,
    is_enumerated,
    is_summable,
    plate_depth,
    sample_nodes,
)
from ..network.likelihood import OBSERVED
from ..network.store import undisturbed
from ..posterior.joint import ChangingLatentsError
from ..prediction.fit import Fit

_FREE, _TRIALS = "{}_unconstrained", 3


@dataclass(frozen=True)
class SampledForm:
    """A ``model`` in that form, with its ``discrete`` latents summed out and those ``freed``.

    ``depth`` is that of its plates, and ``shapes`` are those of the original's latents.
    """

    model: Model
    discrete: tuple[str, ...] = ()
    freed: tuple[str, ...] = ()
    depth: int = 0
    shapes: Mapping[str, torch.Size] = field(default_factory=dict)

    def has_latents(self, names: Collection[str]) -> bool:
        """Whether a guide of these latents is one of this form, as that of earlier chains is."""
        return all(_FREE.format(name) in names for name in self.freed)

    def completed(
        self, draws: Mapping[str, Tensor], fit: Fit, args: Arguments
    ) -> dict[str, Tensor]:
        """The latents of the model itself [n, ...], for this form's ``draws``.

        The discrete ones are drawn given each draw and the data, by backward sampling.
        """
        if not (self.discrete or self.freed):
            return dict(draws)

        def run(sample: Sample) -> poutine.Trace:
            trace = sample.program.trace(
                sample, args, {}, depth=self.depth if self.discrete else None
            )
            if not self.discrete:
                return trace
            given = FillMasked()(Given(dict(sample.values))(self.model))
            whole, params = whole_plates(lengths_in(args)), sample.program.params.in_store()
            with seeded(sample.seed), undisturbed(self.model), params, whole:
                return posterior_of_discretes(partial(given, *args), trace)

        own = {k: v for k, v in draws.items() if k not in map(_FREE.format, self.freed)}
        read = _read(run, (*self.freed, *self.discrete), Program(self.model, fit.record), draws)
        return own | {name: values.reshape(-1, *self.shapes[name]) for name, values in read.items()}

    def of_draws(self, draws: Mapping[str, Tensor], fit: Fit, args: Arguments) -> dict[str, Tensor]:
        """This form's latents, for ``draws`` [n, ...] of those of the model itself."""
        if not self.freed or not set(self.freed) <= draws.keys():
            return dict(draws)

        def run(sample: Sample) -> poutine.Trace:
            nodes = sample.program.trace(sample, args, {}).nodes
            trace = poutine.Trace()
            for name in self.freed:
                free = bijection_of(nodes[name]["fn"]).inv(nodes[name]["value"])
                trace.add_node(_FREE.format(name), value=free)
            return trace

        names = tuple(map(_FREE.format, self.freed))
        return {**draws, **_read(run, names, Program(fit.model, fit.record), draws)}


def _read(
    run: Callable[[Sample], poutine.Trace],
    names: tuple[str, ...],
    program: Program,
    draws: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """These sites' values [n, ...] in the trace that ``run`` gives for each draw."""

    def values(sample: Sample) -> Variables:
        nodes = run(sample).nodes
        return {"sites": {name: nodes[name]["value"] for name in names}}

    seed, by_draw = shared_seed(), zip(*(tensor.unbind() for tensor in draws.values()), strict=True)
    samples = (
        Sample(program, dict(zip(draws, draw, strict=True)), 1.0, number, ())
        for number, draw in enumerate(by_draw, seed)
    )
    chunks = [variables["sites"] for _, variables in run_together(values, samples)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in names}


def sampled_form(model: Model, args: Arguments, kwargs: Keywords) -> SampledForm:
    """The model in the form for chains, as a few runs at different latents show it to be."""
    if runs_directly(model):
        return SampledForm(model)
    runs = []
    for seed in range(_TRIALS):
        with (
            seeded(seed),
            undisturbed(model),
            pyro.validation_enabled(False),
            suppress(RuntimeError),
        ):
            runs.append(poutine.trace(_Anywhere()(model)).get_trace(*args, **kwargs))
    if not runs:
        return SampledForm(model)
    latents = [{k: n for k, n in sample_nodes(run).items() if not n["is_observed"]} for run in runs]
    if not any(map(is_data, sample_nodes(runs[0]).values())):
        latents = [{k: n for k, n in nodes.items() if k != OBSERVED} for nodes in latents]
    if changing := {name for nodes in latents for name in nodes.keys() ^ latents[0].keys()}:
        raise ChangingLatentsError(changing)
    discrete = tuple(name for name, node in latents[0].items() if is_summable(node))
    if discrete and len(discrete) == len(latents[0]):
        raise ValueError(
            "All the model's latents are discrete, so there is nothing for chains to move. "
            "pyro.infer.infer_discrete draws them exactly."
        )
    freed = tuple(name for name in latents[0] if _needs_freeing([nodes[name] for nodes in latents]))
    if not all(is_enumerated(latents[0][name]) for name in discrete):
        model = config_enumerate(model)
    if freed:
        model = poutine.reparam(model, dict.fromkeys(freed, _Unconstrained()))
    shapes = {name: node["value"].shape for name, node in latents[0].items()}
    return SampledForm(model, discrete, freed, plate_depth(runs[0]), shapes)


class _Anywhere(Messenger):
    """Gives each continuous latent a random value near 0 in unconstrained space."""

    def _pyro_sample(self, msg: Message) -> None:
        fn = msg["fn"]
        if msg["value"] is not None or site_is_subsample(msg) or fn.support.is_discrete:
            return
        with suppress(NotImplementedError):
            bijection = bijection_of(fn)
            shape = bijection.inverse_shape(fn.batch_shape + fn.event_shape)
            if _misstates_support(fn) or isinstance(unwrap(fn), dist.ImproperUniform):
                msg["value"] = bijection(torch.rand(shape) * 2 - 1)
            else:
                msg["value"] = init_to_uniform(msg, radius=1.0)


def _needs_freeing(nodes: list[Message]) -> bool:
    """Whether a latent's support is misstated, or differs between these runs."""
    if nodes[0]["fn"].support.is_discrete:
        return False
    try:
        bijections = [bijection_of(node["fn"]) for node in nodes]
    except NotImplementedError:  # The guide says what to do about such a support.
        return False
    value = nodes[0]["value"]
    first, *others = (b(value.new_full(b.inverse_shape(value.shape), 0.5)) for b in bijections)
    moves = any(not torch.allclose(first, other.to(first), equal_nan=True) for other in others)
    return moves or _misstates_support(nodes[0]["fn"])


def _misstates_support(fn: Distribution) -> bool:
    """Whether it transforms a constrained base: it then claims the last transform's range."""
    base = unwrap(fn)
    if type(base).__name__ != "TransformedDistribution":
        return False
    return base_constraint(vars(base)["base_dist"].support) is not constraints.real


def bijection_of(fn: Distribution) -> Transform:
    """From unconstrained space to where a distribution really has its mass."""
    if not _misstates_support(fn):
        return biject_to(support_of(fn))
    parts = vars(unwrap(fn))
    whole = ComposeTransform([bijection_of(parts["base_dist"]), *parts["transforms"]])
    return IndependentTransform(whole, len(fn.event_shape) - whole.codomain.event_dim)


class _Unconstrained(Reparam):
    """Samples a latent's unconstrained value, with the density that its own prior gives that."""

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        fn, bijection = msg["fn"], bijection_of(msg["fn"])
        start = None if msg["value"] is None else bijection.inv(msg["value"])
        name, pulled = _FREE.format(msg["name"]), _Pulled(fn, bijection)
        free = pyro.sample(name, pulled, obs=start, infer={"is_observed": False})
        value = bijection(free) if msg["value"] is None else msg["value"]
        point = dist.Delta(value, event_dim=fn.event_dim).mask(False)
        return {"fn": point, "value": value, "is_observed": True}


class _Pulled(dist.TorchDistribution):
    """The distribution of z, where ``bijection(z)`` has that of ``fn``."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, fn: Distribution, bijection: Transform) -> None:
        self.fn, self.bijection = fn, bijection
        shape = bijection.inverse_shape(fn.batch_shape + fn.event_shape)
        super().__init__(fn.batch_shape, shape[len(fn.batch_shape) :], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.bijection.inv(self.fn.sample(torch.Size(sample_shape)))

    def log_prob(self, free: Tensor) -> Tensor:
        value = self.bijection(free)
        extra = len(self.fn.event_shape) - self.bijection.codomain.event_dim
        jacobian = sum_rightmost(self.bijection.log_abs_det_jacobian(free, value), extra)
        return self.fn.log_prob(value) + jacobian
