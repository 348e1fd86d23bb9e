"""``Program``: a model's loss, log joint and distribution, through Pyro or without it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from torch import Tensor
from torch.distributions import Distribution

from .._core.batches import Arguments
from .._core.foreign import loss_and_trace, mask_of, vectorised_enumeration, whole_plates
from .._core.processes import GLOBAL_STATE, seeded
from .._core.targets import Targets, unwrap
from .._core.tensors import Data, default_device, lengths_in, naming_nans
from .._family.components import Components
from .._family.draw import Draw, RowDraws
from .._family.site import Site, flatten
from ..network.evaluation import Evaluation
from ..network.gains import split_factor
from ..network.layers import has_own_sites, module_mode
from ..network.lifted import LiftedModel, is_customised
from ..network.likelihood import OBSERVED, Likelihood, Part
from ..network.particles import Scored
from ..network.runner import Runner
from ..network.store import undisturbed
from .calling import Model, lifted_in, placement_of, signature_of, with_targets
from .densities import NetworkDensity, TracedDensity
from .groups import NewGroups, without_whole_plates
from .joint import LogJoint, Values
from .record import FitRecord, Provenance, StoredParams
from .tempering import Tempered
from .traces import (
    FillMasked,
    Given,
    check_names,
    data_nodes,
    is_data,
    row_distribution,
    sample_nodes,
    shaped,
    warn_about_priors,
)

_MODEL_SEED = 2**40


@dataclass(frozen=True)
class Sample:
    """One draw of the latents. ``seed`` serves any randomness left in the model.

    ``varying`` names the values that differ between draws. With ``is_point``, the components
    ``index`` decide the draw, but for negligible noise. ``stats`` are a sampler's own. One that
    ``is_marginal`` has a retrofit's mean weights, and stands for all: the program adds their spread
    to the outputs, for classes at the standard ``normal`` draw.
    """

    program: "Program"
    values: Mapping[str, Tensor]
    weight: float
    seed: int
    varying: tuple[str, ...]
    trace: poutine.Trace | None = None
    index: Tensor | None = None
    is_point: bool = False
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    member: int | None = None
    stats: Mapping[str, Tensor] = field(default_factory=dict)
    is_marginal: bool = False
    normal: Tensor | None = None


def program_of(model: Model, record: FitRecord | None = None) -> "Program":
    """The way to run ``model`` for one call: directly, if it is a plain lifted network."""
    plain = isinstance(model, LiftedModel) and not is_customised(model, LiftedModel)
    kind = DirectProgram if plain and not has_own_sites(model.net) else Program  # type: ignore[attr-defined]
    return kind(model, record)


class Program:
    """Runs any model through Pyro's handlers.

    ``drew_from_prior`` says that the last trace met groups or rows which its draw did not cover.
    """

    is_direct = False
    caveat: str | None = None

    def __init__(self, model: Model, record: FitRecord | None) -> None:
        self.model, self.place, self._record = model, placement_of(model), record
        self.params = StoredParams() if record is None else record.params
        self.drew_from_prior = False
        self._new_rows: tuple[Arguments | None, Sequence[str]] = None, ()

    def unfamiliarity(self) -> Tensor | None:
        """That of the last batch's rows, if it was measured."""
        return None

    def loss(
        self,
        guide: Model,
        args: Arguments,
        num_rows: int,
        reweigh: Callable[[Model], Model] | None = None,
        depth: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """``Trace_ELBO``'s loss per row, and apart from it the data term, which it can drown.

        With the ``depth`` of the plates, marked sites are summed out, which leaves no data term.
        """
        model = self.model if reweigh is None else reweigh(self.model)
        with FillMasked():  # Outside the loss, since a messenger guide runs the model itself.
            if depth is not None:
                elbo = TraceEnum_ELBO(max_plate_nesting=depth)
                loss = elbo.differentiable_loss(model, guide, *args) / num_rows
                return loss, loss.detach()
            loss, trace = loss_and_trace(Trace_ELBO(), model, guide, args)
        terms = (n["log_prob_sum"].detach() for n in filter(is_data, sample_nodes(trace).values()))
        return loss / num_rows, torch.as_tensor(-sum(terms) / num_rows)

    @contextmanager
    def log_joint(
        self, components: Components, batches: Sequence[Arguments], kwargs: Data = None
    ) -> Iterator[LogJoint]:
        """The density, valid within this context. A hand-written model's data are one batch."""
        centres = {name: means[:1].detach() for name, means in components.centres().items()}
        start = flatten(centres, 1)[0].to("cpu", torch.float64)
        values = {name: site.constrain(centres[name][0]) for name, site in components.sites.items()}
        unseen = GLOBAL_STATE, poutine.block(), module_mode(self.model, training=False)
        unseen += self.params.in_store(), whole_plates(lengths_in((batches[0], kwargs)))  # type: ignore[assignment]
        with ExitStack() as stack:
            for context in (*unseen, torch.inference_mode(False), torch.enable_grad()):
                stack.enter_context(context)
            density = self._density(components.sites, batches, kwargs or {}, values)
            stack.enter_context(pyro.validation_enabled(False))  # vmap cannot read values.
            stack.enter_context(vectorised_enumeration())
            joint = density.joint(components, start, values)
            with default_device(torch.device("cpu")):
                yield joint

    def _density(
        self, sites: Mapping[str, Site], batches: Sequence[Arguments], kwargs: Data, start: Values
    ) -> TracedDensity | NetworkDensity:
        return TracedDensity(self.model, sites, self.place(batches[0]), self.place(kwargs), start)

    def trace(
        self,
        sample: Sample,
        args: Arguments,
        kwargs: Data,
        *,
        observe: bool = True,
        depth: int | None = None,
    ) -> poutine.Trace:
        """The model's trace under the draw's values, enumerated left of ``depth`` plates."""
        model = self.model if observe else poutine.uncondition(self.model)
        model = model if depth is None else poutine.enum(model, -1 - depth)
        if self._new_rows[0] is not args:
            rows = Provenance() if self._record is None else self._record.rows
            self._new_rows = args, rows.local if rows.are_other(args) else ()
        if sample.trace is None:
            model = Given(dict(sample.values))(model)
        else:
            model = poutine.replay(model, trace=without_whole_plates(sample.trace))
        if self._record is not None and self._record.heads:
            model = Tempered(self._record.heads)(model)
        groups = NewGroups(sample.values, self._new_rows[1])
        alone, whole = seeded(sample.seed + _MODEL_SEED), whole_plates(lengths_in((args, kwargs)))
        with (
            alone,
            undisturbed(self.model),
            self.params.in_store(),
            whole,
            naming_nans((args, kwargs)),
        ):
            trace = poutine.trace(groups(FillMasked()(model))).get_trace(*args, **kwargs)
        groups.check(trace)
        self.drew_from_prior = bool(groups.fresh or groups.resized)
        if sample.trace is None:
            check_names(sample.values, trace)
        return trace

    def distribution(
        self, sample: Sample, args: Arguments, site: str | None = None, *, check: bool = True
    ) -> tuple[Distribution, Targets | None]:
        """The distribution over the targets with the rows first, and any targets given."""
        trace = self.trace(sample, args, {})
        nodes = data_nodes(trace, sample.values)
        if sample.trace is None and any(not n["is_observed"] for n in nodes.values()):
            warn_about_priors(nodes, site)
        if site is None and (len(nodes) == 1 or OBSERVED in nodes):
            site = OBSERVED if OBSERVED in nodes else next(iter(nodes))
        site = next(iter(nodes)) if site is None and lifted_in(self.model) else site
        if site not in nodes:
            raise ValueError(
                f"Say which site to predict with site=. The model's data sites are {list(nodes)}."
            )
        node = nodes[site]
        if isinstance(node["fn"], Scored):
            return row_distribution(node), node["fn"].targets
        mask, fn = mask_of(node), node["fn"]
        rows = row_distribution(
            node | {"fn": fn.base_dist} if isinstance(fn, MaskedDistribution) else node
        )
        if not node["is_observed"]:
            return rows, None
        if mask is not None:
            mask = torch.as_tensor(mask, device=node["value"].device)
            extra = fn.event_dim - len(rows.event_shape)
            mask = mask.view(mask.shape + (1,) * extra).expand(rows.batch_shape)
        return rows, Targets(node["value"].expand(rows.batch_shape + rows.event_shape), mask)


class DirectProgram(Program):
    """Runs a lifted network on given weights, without Pyro."""

    is_direct = True
    model: LiftedModel
    _batch: tuple[Arguments | None, Data, Data] = None, None, None

    @cached_property
    def evaluation(self) -> Evaluation:
        head = self.model.likelihood
        if not (place := self.place.precise).holds(head.temperature):
            head = copy.deepcopy(head).to(place.device, place.dtype)
        return Evaluation(self.model.site_map, self.model.net, head)

    def nll(
        self,
        runner: Runner,
        draw: Draw,
        args: Arguments,
        weigh: Callable[[RowDraws | None], Tensor] | None = None,
        check: bool = False,
    ) -> Tensor:
        """The loss's data term for one draw, with each row's weight if ``weigh`` gives any."""
        (x, y), likelihood = args, self.model.likelihood
        by_row = runner.rows_of(draw, x, y)
        rows = None if by_row is None else dict.fromkeys(draw.slots, by_row)
        output = likelihood.tensor_of(runner(draw.values, likelihood.inputs(x, y), rows))
        for part in likelihood.parts(output, y).values() if check else ():
            part.head.check_targets(part.y, part.head(part.output))
        return likelihood.nll(output, y, weigh and weigh(by_row))

    def _density(
        self, sites: Mapping[str, Site], batches: Sequence[Arguments], kwargs: Data, start: Values
    ) -> NetworkDensity:
        bind, arrange = signature_of(self.model).bind, with_targets(self.model)
        pairs = [arrange(bind(*args, **kwargs).args) for args in batches]
        return NetworkDensity(self.model, self.place(pairs), start)

    def distribution(
        self, sample: Sample, args: Arguments, site: str | None = None, *, check: bool = True
    ) -> tuple[Distribution, Targets | None]:
        parts = self.parts(sample, args)
        if site is not None and site not in parts:
            raise ValueError(f"There is no site {site!r} to predict. The model has {list(parts)}.")
        return self.read(parts[site or next(iter(parts))], check=check)

    def parts(self, sample: Sample, args: Arguments, raw: bool = False) -> Data:
        """Each head's part of one pass; or, ``raw``, the network's output."""
        head = self.head
        if self._batch[0] is not args:  # Every draw meets the same objects, which the run knows.
            y = self.place.precise(args[1:] or (None,))[0]
            self._batch = args, self.place(head.inputs(args[0], y)), y
        _, x, y = self._batch
        output = self.output(sample, x, raw)
        return output if raw else head.parts(output, y)

    @property
    def head(self) -> Likelihood:
        return cast(Likelihood, self.evaluation.head)

    def output(self, sample: Sample, x: Data, raw: bool) -> Data:
        """The network's output under the draw: ``raw``, or as the likelihood takes it."""
        varying, read = (*sample.varying, *sample.statistics), None if raw else self.head.tensor_of
        with self.evaluation.running():
            return self.evaluation(self.values(sample), x, varying, read)

    def values(self, sample: Sample) -> dict[str, Tensor]:
        """The draw's weights and statistics, checked, and as the network takes them."""
        odd = self.model.site_map.shapes.keys() ^ sample.values.keys()
        if odd := {name for name in odd if not split_factor(name)}:
            raise ValueError(
                f"The guide and the model disagree about the sites {sorted(odd)[:4]}. "
                "Pass the model that the guide was made for."
            )
        values = self.place({**sample.values, **sample.statistics})
        if sample.index is None:  # Samples that the user brought.
            shapes = self.evaluation.runner.shapes(values)
            values = {name: shaped(name, values[name], shape) for name, shape in shapes.items()}
        return values

    def read(self, part: Part, *, check: bool = True) -> tuple[Distribution, Targets | None]:
        """One head's distribution, and its targets if there are any."""
        with self.evaluation.running():
            distribution = part.head(part.output)
            if part.y is None:
                return unwrap(distribution), None
            if check:
                part.head.check_targets(part.y, distribution)
            return unwrap(distribution), part.head.targets(part.y, distribution)
