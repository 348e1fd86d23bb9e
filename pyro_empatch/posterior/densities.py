"""The log joint of a hand-written or lifted model, on all of its data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import ImproperUniform, MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    TransformedDistribution,
    VonMises,
    biject_to,
    constraints,
)

from .._core.batches import Arguments
from .._core.distributions import support_of
from .._core.foreign import mask_of, vectorised_enumeration, whole_plates, without_handlers
from .._core.processes import GLOBAL_STATE
from .._core.targets import Targets, unwrap
from .._core.tensors import Keywords, count_rows, default_device, lengths_in
from .._program.arguments import Model, signature_of
from .._program.calling import lifted_in, with_targets
from .._program.direct import runs_directly
from .._program.program import Program
from .._program.site import Site, flatten
from .._program.traces import (
    Enumerate,
    FillMasked,
    is_data,
    is_enumerated,
    is_factor,
    parameters_of,
    plate_depth,
    row_distribution,
    sample_nodes,
)
from ..network.evaluation import Evaluation
from ..network.layers import module_mode
from ..network.lifted import LiftedModel
from ..network.likelihood import Likelihood
from .joint import ChangingLatentsError, LogJoint, Values


@contextmanager
def log_joint(
    program: Program,
    sites: Mapping[str, Site],
    start: Values,
    batches: Sequence[Arguments],
    kwargs: Keywords,
) -> Iterator[LogJoint]:
    """The density of the model's ``sites``, valid within this context.

    ``start`` holds an unconstrained value of each, in the type and on the device that the model
    needs. A hand-written model's data are one batch.
    """
    flat = flatten(start, 1)[0].to("cpu", torch.float64)
    values = {name: site.constrain(start[name]) for name, site in sites.items()}
    model, place = program.model, program.place
    with (
        GLOBAL_STATE,
        poutine.block(),
        module_mode(model, training=False),
        program.params.in_store(),
        whole_plates(lengths_in((batches[0], kwargs))),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        density: NetworkDensity | TracedDensity
        if runs_directly(model):
            bind, arrange = signature_of(model).bind, with_targets(model)
            pairs = [arrange(bind(*args, **kwargs).args) for args in batches]
            density = NetworkDensity(model, place(pairs), values)
        else:
            density = TracedDensity(model, sites, place(batches[0]), place(kwargs), values)
        with pyro.validation_enabled(False), vectorised_enumeration():  # vmap cannot read values.
            joint = density.joint(sites, flat, values)
            with default_device(torch.device("cpu")):
                yield joint


class NetworkDensity:
    """A lifted network's log joint over its sites. A fixed backbone runs only once."""

    def __init__(self, model: LiftedModel, batches: Sequence[Arguments], start: Values) -> None:
        runner = model.bind(follow=True)
        self.place, self.batches, prior = runner.placement, batches, model.prior
        self.priors = {name: prior.of_site(name, start[name].shape, runner) for name in start}
        self.factor = model.num_data / sum(count_rows(y) for _, y in batches)
        self.targets: dict[tuple[Evaluation, str], Targets] = {}
        self.runs = [Evaluation(runner.site_map, model.net, model.likelihood) for _ in batches]
        self.parameters = [p for p in model.likelihood.parameters() if p.requires_grad]
        with torch.no_grad():
            self(start, check=True)

    def joint(self, sites: Mapping[str, Site], start: Tensor, values: Values) -> LogJoint:
        joint = LogJoint(self, None, sites, values, self.parameters, start)
        joint.batch_scale = max(self.factor, 1)
        return joint

    def __call__(self, values: Values, check: bool = False) -> tuple[Tensor, Tensor]:
        data_term = torch.zeros((), dtype=torch.float64, device=self.place.device)
        for run, (x, y) in zip(self.runs, self.batches, strict=True):
            head = cast(Likelihood, run.head)
            output = run(values, head.inputs(x, y), tuple(values), head.tensor_of)
            for site, part in head.parts(output, y).items():
                distribution = part.head(part.output)
                if check:
                    part.head.check_targets(part.y, distribution)
                    self.targets[run, site] = part.head.targets(part.y, distribution)
                rows = part.head.log_likelihood(distribution, self.targets[run, site])
                data_term = data_term + rows.sum(dtype=torch.float64) * self.factor * part.share
        priors = (self.priors[name].log_prob(value).double() for name, value in values.items())
        return sum(priors, data_term), data_term


class _Replay(Messenger):
    def __init__(self, values: Values) -> None:
        self.values = values

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]
        elif is_enumerated(msg):
            msg["infer"] = msg["infer"] | {"enumerate": "parallel"}


class TracedDensity:
    """Runs a Pyro model: on all of its rows, with marked sites summed out."""

    def __init__(
        self,
        model: Model,
        sites: Mapping[str, Site],
        args: Arguments,
        kwargs: Keywords,
        start: Values,
    ) -> None:
        self.model, self.sites, self.args, self.kwargs = FillMasked()(model), sites, args, kwargs
        self.depth: int | None = None
        trace = self._trace({} if any(site.subsampled for site in sites.values()) else start)
        nodes, lifted = sample_nodes(trace), lifted_in(model)
        for name in sites.keys() & nodes.keys():
            if any(f.full_size not in (None, f.size) for f in nodes[name]["cond_indep_stack"]):
                raise ValueError(f"The data hold only some of the rows of {name!r}. Pass them all.")
        self._check(nodes := sample_nodes(trace := self._trace(start)), start)
        self.angles = [name for name in sites if isinstance(unwrap(nodes[name]["fn"]), VonMises)]
        self.improper = [name for name in sites if _is_flat(nodes[name])]
        observes = any(is_data(node) or is_factor(node) for node in nodes.values())
        scales = {_mean_scale(nodes[name]) for name in sites}
        self.weight = scales.pop() if len(scales) == 1 else 1.0
        of_data = [_mean_scale(node) / self.weight for node in nodes.values() if is_data(node)]
        self.batch_scale = max(min(of_data, default=1), 1)
        self.is_partial = not observes and without_handlers(model) is not model
        fixed = set() if lifted is None else set(lifted.net.parameters())
        self.parameters = [p for p in parameters_of(trace, model) if p not in fixed]
        if any(map(is_enumerated, nodes.values())):
            if any(
                is_enumerated(n) and torch.as_tensor(n["scale"]).ne(1).any() for n in nodes.values()
            ):
                raise ValueError(
                    "An enumerated latent is subsampled or scaled. Fit a version of the model that "
                    "takes all of its rows at once."
                )
            self.depth = plate_depth(trace)
            self.summing = TraceEinsumEvaluator(self._trace(start), True, self.depth)

    def joint(self, sites: Mapping[str, Site], start: Tensor, values: Values) -> LogJoint:
        """Once the density is seen to depend on the latents alone, and their supports on none."""
        joint = LogJoint(self, self.nodes, sites, values, self.parameters, start, self.angles)
        joint.prior_weight, joint.is_partial = self.weight, self.is_partial
        joint.batch_scale, joint.improper = self.batch_scale, self.improper
        with torch.no_grad():
            if not torch.allclose(self(values)[0], self(values)[0], equal_nan=True):
                raise ValueError(
                    "The model's density differs between runs at the same latents. Give the guide "
                    "the whole model, with no site hidden and with no other randomness."
                )
            for shift in (0.37, -0.37):
                with suppress(torch.linalg.LinAlgError):  # It has no density there.
                    self.check_supports(joint.constrain(start + shift)[0])
                    break

        def prior_draws(count: int) -> Tensor:
            with default_device(joint.device):
                return self.prior_draws(count).to(start)

        joint.prior_draws = prior_draws
        return joint

    def _check(self, nodes: Mapping[str, Message], start: Values) -> None:
        if odd := sorted(_free(nodes) ^ self.sites.keys()):
            raise ValueError(
                f"The guide and the model disagree about the latents {odd[:4]}. Pass the model "
                "that the guide was made for, with all of its observations."
            )
        for name, node in nodes.items():
            if is_data(node):
                row_distribution(node)
            if is_data(node) and not node["value"].isfinite().all() and not _masks_nans(node):
                raise ValueError(
                    f"The site {name!r} observes NaN or infinity. Mask and fill those rows."
                )
            try:
                node["fn"].log_prob(node["value"])
            except ValueError as error:
                raise ValueError(f"The site {name!r} cannot be scored: {error}") from None

    def _trace(self, values: Values) -> poutine.Trace:
        model = _Replay(values)(self.model)
        if self.depth is not None:
            model = Enumerate(-1 - self.depth)(model)
        return poutine.trace(model).get_trace(*self.args, **self.kwargs)

    def nodes(self, values: Values) -> dict[str, Message]:
        nodes = self._trace(values).nodes
        return {name: nodes[name] for name in self.sites}

    def __call__(self, values: Values) -> tuple[Tensor, Tensor]:
        trace = self._trace(values)
        if odd := _free(sample_nodes(trace)) ^ self.sites.keys():
            raise ChangingLatentsError(odd)
        if self.depth is None:
            terms = {name: _log_prob(node) for name, node in sample_nodes(trace).items()}
            total, priors = torch.stack(list(terms.values())).sum(), [terms[k] for k in self.sites]
        else:
            total = self.summing.log_prob(poutine.util.prune_subsample_sites(trace)).double()
            priors = [trace.nodes[name]["log_prob_sum"] for name in self.sites]
        return total, total - sum(priors)

    def check_supports(self, values: Values) -> None:
        """Raise if a latent's support is not the one that it had at the start."""
        for name, node in self.nodes(values).items():
            site = self.sites[name]
            free = node["value"].new_full(site.shape, 0.5)
            if not torch.allclose(biject_to(support_of(node["fn"]))(free), site.constrain(free)):
                raise ValueError(
                    f"The support of {name!r} depends on another latent. Use sample; or for a "
                    "guide, sample a fraction from Uniform(0, 1) and multiply it by the bound."
                )

    @torch.no_grad()
    def prior_draws(self, count: int) -> Tensor:
        """Unconstrained draws [n, D], as far as the priors can be sampled."""
        draws = []
        for _ in range(count):
            try:
                nodes = sample_nodes(self._trace({}))
            except (RuntimeError, ValueError):
                continue
            if odd := _free(nodes) ^ self.sites.keys():
                raise ChangingLatentsError(odd)
            free = {k: site.unconstrain(nodes[k]["value"]) for k, site in self.sites.items()}
            draws.append(flatten(free, 1).cpu())
        return (
            torch.cat(draws)
            if draws
            else torch.zeros(0, sum(math.prod(s.shape) for s in self.sites.values()))
        )


def _free(nodes: Mapping[str, Message]) -> set[str]:
    return {k for k, node in nodes.items() if not (node["is_observed"] or is_enumerated(node))}


def _is_flat(node: Message) -> bool:
    return isinstance(unwrap(node["fn"]), ImproperUniform) or mask_of(node) is False


def _mean_scale(node: Message) -> float:
    return float(torch.as_tensor(node["scale"], device="cpu").double().mean())


def _log_prob(node: Message) -> Tensor:
    log_prob = node["fn"].log_prob(node["value"])
    if node["is_observed"] and (inside := _within_bounds(node["fn"], node["value"])) is not None:
        log_prob = log_prob.where(inside.reshape(*log_prob.shape, -1).all(-1), -math.inf)
    return scale_and_mask(log_prob, node["scale"], mask_of(node)).sum(dtype=torch.float64)


def _within_bounds(fn: Distribution, value: Tensor) -> Tensor | None:
    """Where ``value`` is possible, if the support's bounds can move with the latents.

    With validation off, as vmap needs it, an impossible value still gets a finite density.
    """
    if type(fn).__name__ == "TransformedDistribution" and isinstance(fn, TransformedDistribution):
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        support = fn.base_dist.support
        if support is None or support in (constraints.real, constraints.real_vector):
            return None
        return support.check(value)
    if isinstance(fn, Independent | MaskedDistribution):
        return _within_bounds(fn.base_dist, value)
    moves = any(isinstance(bound, Tensor) for bound in getattr(fn.support, "__dict__", {}).values())
    return fn.support.check(value) if moves and fn.support is not None else None


def _masks_nans(node: Message) -> bool:
    """Whether the site's distribution scores missing values, as ``NanMaskedNormal`` does."""
    with suppress(ValueError):
        return bool(node["fn"].log_prob(node["value"]).isfinite().all())
    return False
