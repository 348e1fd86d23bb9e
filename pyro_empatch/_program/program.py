"""``Program``: a model's loss, log joint and distribution, through Pyro or without it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Delta, MaskedDistribution
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, config_enumerate
from torch import Tensor
from torch.distributions import Distribution

from .._core.batches import Arguments
from .._core.foreign import loss_and_trace, mask_of, whole_plates
from .._core.processes import seeded
from .._core.targets import Targets
from .._core.tensors import Keywords, lengths_in, naming_nans
from ..network.likelihood import OBSERVED
from ..network.particles import Scored
from ..network.store import undisturbed
from .arguments import Model
from .calling import lifted_in, placement_of
from .groups import NewGroups, without_whole_plates
from .record import FitRecord, Provenance, StoredParams
from .tempering import Tempered
from .traces import (
    Enumerate,
    FillMasked,
    Given,
    check_names,
    data_nodes,
    is_data,
    is_factor,
    row_distribution,
    sample_nodes,
    warn_about_priors,
)

_MODEL_SEED = 2**40


@dataclass(frozen=True)
class Sample:
    """One draw of the latents, with its ``weight``. ``seed`` serves any other randomness.

    ``varying`` names the values that differ between draws. With ``is_point``, the components
    ``index`` decide the draw, but for negligible noise. ``statistics`` are the network's buffers
    that go with it, and ``stats`` are a sampler's own. A draw whose uncertainty is all added to
    its outputs stands for ``num_output_draws`` there.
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
    num_output_draws: int = 1


class Conditional(NamedTuple):
    """p(y | x, θ) at one site, for one batch and one draw, with the rows first."""

    weight: float
    distribution: Distribution
    targets: Targets | None
    unfamiliarity: Tensor | None = None


class Program:
    """Runs any model through Pyro's handlers.

    ``drew_from_prior`` says that the last trace met groups or rows which its draw did not cover.
    """

    def __init__(self, model: Model, record: FitRecord | None) -> None:
        self.model, self.place, self._record = model, placement_of(model), record
        self.params = StoredParams() if record is None else record.params
        self.drew_from_prior = False
        self._new_rows: tuple[Arguments | None, Sequence[str]] = None, ()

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

    def trace(
        self,
        sample: Sample,
        args: Arguments,
        kwargs: Keywords,
        *,
        observe: bool = True,
        depth: int | None = None,
    ) -> poutine.Trace:
        """The model's trace under the draw's values, enumerated left of ``depth`` plates."""
        model = self.model if observe else poutine.uncondition(self.model)
        if self._new_rows[0] is not args:
            rows = Provenance() if self._record is None else self._record.rows
            self._new_rows = args, rows.local if rows.are_other(args) else ()
        if sample.trace is None:
            model = Given(dict(sample.values))(model)
        else:
            model = poutine.replay(model, trace=without_whole_plates(sample.trace))
        if depth is not None:
            model = Enumerate(-1 - depth)(config_enumerate(model))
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

    def conditionals(
        self, samples: Iterable[Sample], args: Arguments, site: str | None = None
    ) -> Iterator[Conditional]:
        """Each draw's distribution over the targets at ``site``, and any targets given."""
        for sample in samples:
            yield Conditional(sample.weight, *self._distribution(sample, args, site))

    def _distribution(
        self, sample: Sample, args: Arguments, site: str | None
    ) -> tuple[Distribution, Targets | None]:
        trace = self.trace(sample, args, {})
        nodes = data_nodes(trace, sample.values)
        if site not in nodes and site in sample_nodes(trace) and not is_factor(trace.nodes[site]):
            return Delta(torch.atleast_1d(trace.nodes[site]["value"]) * 1.0), None
        if sample.trace is None and any(not n["is_observed"] for n in nodes.values()):
            warn_about_priors(nodes, site)
        if site is None and (len(nodes) == 1 or OBSERVED in nodes):
            site = OBSERVED if OBSERVED in nodes else next(iter(nodes))
        site = next(iter(nodes)) if site is None and lifted_in(self.model) else site
        if site not in nodes:
            problem = (
                "Say which site to predict with site="
                if site is None
                else f"The model has no site {site!r} to predict"
            )
            raise ValueError(f"{problem}. Its data sites are {list(nodes)}.")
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
