"""The log joint of a hand-written or lifted model, on all of its data."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from .._core.batches import Arguments
from .._core.targets import Targets
from .._core.tensors import Data, count_rows
from .._family.components import Components
from .._family.site import Site, flatten, support_of
from ..network.evaluation import Evaluation
from ..network.lifted import LiftedModel
from ..network.likelihood import Likelihood
from .calling import Model, lifted_in
from .joint import LogJoint, Values
from .traces import (
    FillMasked,
    is_data,
    is_enumerated,
    parameters_of,
    plate_depth,
    row_distribution,
    sample_nodes,
)

_PRIOR_STARTS = 24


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

    def joint(self, components: Components, start: Tensor, _: Values) -> LogJoint:
        return LogJoint(self, None, components.sites, components.learned(), self.parameters, start)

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


class _Slice(NamedTuple):
    """Rows for a subsampling plate, weighted so that over all slices each row counts once."""

    rows: Tensor
    weights: Tensor


class _Replay(Messenger):
    def __init__(self, values: Values, slices: Mapping[str, _Slice]) -> None:
        self.values, self.slices, self.rows = values, slices, dict[str, Tensor]()

    def _pyro_sample(self, msg: Message) -> None:
        name, frames = msg["name"], [f for f in msg["cond_indep_stack"] if f.vectorized]
        if name in self.slices:
            msg["value"] = self.slices[name].rows
        elif name in self.values:
            value = self.values[name]
            for frame in frames:
                if frame.full_size not in (None, frame.size):
                    value = value.index_select(
                        frame.dim - msg["fn"].event_dim, self.rows[frame.name]
                    )
            msg["value"] = value
        elif is_enumerated(msg):
            msg["infer"] = msg["infer"] | {"enumerate": "parallel"}
        for frame in frames:
            if frame.name in self.slices:
                weights = self.slices[frame.name].weights.view(-1, *[1] * (-frame.dim - 1))
                msg["scale"] = msg["scale"] * weights

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self.rows[msg["name"]] = msg["value"]


class _Enumerate(EnumMessenger):
    def _pyro_post_sample(self, msg: Message) -> None:
        """Pyro reads a value's shape through ``.data``, which vmap forbids."""
        super()._pyro_post_sample(msg | {"value": torch.empty(msg["value"].shape, device="meta")})


class TracedDensity:
    """Runs a Pyro model: once for each slice if it subsamples, with marked sites summed out."""

    def __init__(
        self, model: Model, sites: Mapping[str, Site], args: Arguments, kwargs: Data, start: Values
    ) -> None:
        self.model, self.sites, self.args, self.kwargs, self.depth = (
            FillMasked()(model),
            sites,
            args,
            kwargs,
            None,
        )
        with _RandomPlates() as plates:
            trace = self._trace(start, {})
        nodes, lifted = sample_nodes(trace), lifted_in(model)
        self._check(nodes, start)
        for name in sites:
            frames = (f for f in nodes[name]["cond_indep_stack"] if f.name not in plates.slices)
            if any(frame.full_size not in (None, frame.size) for frame in frames):
                raise ValueError(f"The data hold only some of the rows of {name!r}. Pass them all.")
        fixed = set() if lifted is None else set(lifted.net.parameters())
        self.parameters = [p for p in parameters_of(trace, model) if p not in fixed]
        combinations = itertools.product(*plates.slices.values())
        self.slices = [dict(zip(plates.slices, each, strict=True)) for each in combinations]
        if any(map(is_enumerated, nodes.values())):
            if any(
                is_enumerated(n) and torch.as_tensor(n["scale"]).ne(1).any() for n in nodes.values()
            ):
                raise ValueError(
                    "An enumerated latent is subsampled or scaled. Fit a version of the model that "
                    "takes all of its rows at once."
                )
            self.depth = plate_depth(trace)
            self.summing = TraceEinsumEvaluator(self._trace(start, {}), True, self.depth)

    def joint(self, components: Components, start: Tensor, values: Values) -> LogJoint:
        """Once the density is seen to depend on the latents alone, and their supports on none."""
        joint = LogJoint(self, self.nodes, self.sites, components.learned(), self.parameters, start)
        with torch.no_grad():
            if not torch.allclose(self(values)[0], self(values)[0], equal_nan=True):
                raise ValueError(
                    "The model's density differs between runs at the same latents. Give the guide "
                    "the whole model, with no site hidden and with no other randomness."
                )
            self.check_supports(joint.constrain(start + 0.37)[0])
            joint.other_starts = self.prior_draws(values).to(start)
        return joint

    def _check(self, nodes: Mapping[str, Message], start: Values) -> None:
        free = {n for n, node in nodes.items() if not (node["is_observed"] or is_enumerated(node))}
        if odd := sorted(free ^ self.sites.keys()):
            raise ValueError(
                f"The guide and the model disagree about the latents {odd[:4]}. Pass the model "
                "that the guide was made for, with all of its observations."
            )
        for name, node in nodes.items():
            if is_data(node):
                row_distribution(node)
            if node["is_observed"] and not node["value"].isfinite().all() and is_data(node):
                raise ValueError(
                    f"The site {name!r} observes NaN or infinity. Mask and fill those rows."
                )
            try:
                node["fn"].log_prob(node["value"])
            except ValueError as error:
                raise ValueError(f"The site {name!r} cannot be scored: {error}") from None

    def _trace(self, values: Values, slices: Mapping[str, _Slice]) -> poutine.Trace:
        model = _Replay(values, slices)(self.model)
        if self.depth is not None:
            model = _Enumerate(-1 - self.depth)(model)
        return poutine.trace(model).get_trace(*self.args, **self.kwargs)

    def nodes(self, values: Values) -> dict[str, Message]:
        """The latents that have a value for all of their rows."""
        nodes = self._trace(values, self.slices[0]).nodes
        return {name: nodes[name] for name, site in self.sites.items() if not site.subsampled}

    def __call__(self, values: Values) -> tuple[Tensor, Tensor]:
        totals, priors = [], []
        for slices in self.slices:
            trace = self._trace(values, slices)
            nodes = sample_nodes(trace)
            if self.depth is None:
                terms = {name: _log_prob(node) for name, node in nodes.items()}
                totals.append(torch.stack(list(terms.values())).sum())
                priors += [terms[name] for name in self.sites]
            else:
                totals.append(
                    self.summing.log_prob(poutine.util.prune_subsample_sites(trace)).double()
                )
                priors += [trace.nodes[name]["log_prob_sum"] for name in self.sites]
        total = torch.stack(totals).mean()
        return total, total - sum(priors) / len(totals)

    def check_supports(self, values: Values) -> None:
        """Raise if a latent's support is not the one that it had at the start."""
        for name, node in self.nodes(values).items():
            site = self.sites[name]
            free = node["value"].new_full(site.shape, 0.5)
            if not torch.allclose(biject_to(support_of(node["fn"]))(free), site.constrain(free)):
                raise ValueError(
                    f"The support of {name!r} depends on another latent. Reparameterise it, as by "
                    "sampling a fraction from Uniform(0, 1) and multiplying it by the bound."
                )

    def prior_draws(self, start: Values) -> Tensor:
        """Unconstrained draws [n, D], as far as the priors can be sampled."""
        found = []
        for _ in range(
            0 if any(site.subsampled for site in self.sites.values()) else _PRIOR_STARTS
        ):
            with suppress(RuntimeError, ValueError):
                nodes = self._trace({}, self.slices[0]).nodes
                free = {
                    name: site.unconstrain(nodes[name]["value"])
                    for name, site in self.sites.items()
                }
                found.append(flatten(free, 1).cpu())
        return (
            torch.cat(found)
            if found
            else torch.zeros(0, sum(math.prod(s.shape) for s in self.sites.values()))
        )


class _RandomPlates(Messenger):
    """Cuts each plate that draws a random subsample into slices of that size."""

    def __init__(self) -> None:
        self.slices: dict[str, list[_Slice]] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and msg["value"] is None:
            size, part = msg["fn"].size, msg["fn"].subsample_size
            if part is not None and part < size:
                rows = torch.arange(math.ceil(size / part) * part, device=msg["fn"].device) % size
                weights = (len(rows) / size / rows.bincount())[rows]
                self.slices[msg["name"]] = list(map(_Slice, rows.split(part), weights.split(part)))


def _log_prob(node: Message) -> Tensor:
    log_prob = scale_and_mask(node["fn"].log_prob(node["value"]), node["scale"], node["mask"])
    return log_prob.sum(dtype=torch.float64)
