"""``Fit``: a model with whatever gives its draws, as any Pyro guide gives them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from os import PathLike
from typing import NamedTuple, TypeAlias

import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.foreign import rename_guide, whole_plates, without_handlers
from .._core.frames import Columns
from .._core.processes import seeded
from .._core.tensors import Data, Keywords, lengths_in
from .._program.arguments import Model
from .._program.calling import lifted_in, placement_of
from .._program.direct import program_of, runs_directly
from .._program.program import Program, Sample
from .._program.record import record_of
from .._program.traces import sample_nodes
from ..guide.components import Components
from ..guide.guide import EnsemblePatchGuide
from ..guide.setting_up import set_up_guide
from ..guide.whitened import WhitenedComponents, log_joint_of
from ..network.fingerprint import fitted_tensors
from ..network.layers import has_own_sites, module_mode
from ..network.lifted import LiftedModel, posthoc_of
from ..network.likelihood import Likelihood
from ..network.posthoc import PostHoc
from ..network.store import claim_entries, undisturbed, unique_name
from ..posterior.joint import LogJoint
from .request import Request

Source: TypeAlias = Callable[..., object] | MCMC | Mapping[str, Tensor] | str | PathLike[str]
"""What gives a model's draws: a guide, an ensemble, a finished ``MCMC``, stored samples, or
ArviZ's object or netCDF file of them."""
USUAL_DRAWS = 30
_EXPORTED_WEIGHTS, _EXPORTED_LATENTS = 200, 1000
"""The usual number of draws for ArviZ: of a lifted model, and of any other."""


class Share(NamedTuple):
    """The part of a request that falls to one ``member`` of an ensemble, or all of it to a fit."""

    fit: "Fit"
    request: Request
    weight: float = 1.0
    member: int | None = None


class Fit:
    """A model with whatever gives its draws, answering as any Pyro guide would.

    ``components`` is None unless the guide is ours, and ``lifted`` unless the model is.

    ``posterior`` is ``components`` again, if they are a posterior guide's.
    """

    def __init__(self, model: Model, guide: Data) -> None:
        self.model, self.guide, self.record = model, guide, record_of(guide)
        self.lifted = model if isinstance(model, LiftedModel) else None

    @property
    def components(self) -> Components | None:
        return None

    @property
    def posterior(self) -> WhitenedComponents | None:
        return self.components if isinstance(self.components, WhitenedComponents) else None

    @property
    def members(self) -> Sequence["Fit"]:
        """The fits that have a model of their own."""
        return [self]

    @property
    def member_weights(self) -> Tensor | None:
        return None

    @property
    def num_chains(self) -> int:
        return 1

    @property
    def module(self) -> nn.Module | None:
        """What owns the model's tensors, inside any handler or wrapper."""
        inner = without_handlers(self.model)
        return (
            inner
            if isinstance(inner, nn.Module)
            else lifted_in(getattr(self.guide, "model", inner))
        )

    @property
    def columns(self) -> Columns:
        """The frames' columns: those that a lifted model remembers, or else the guide."""
        lifted = lifted_in(self.model)
        return self.members[0].record.columns if lifted is None else lifted.columns

    @property
    def heads(self) -> dict[str, Likelihood]:
        """What holds the temperature of each observed site: if lifted, its likelihood."""
        return dict(self.record.heads) if self.lifted is None else self.lifted.likelihood.heads()

    def forget_calibration(self) -> None:
        """Drop what was measured on the last fit's weights."""
        for head in self.record.heads.values():
            head.reset_temperature()
        if self.lifted is not None:
            self.lifted.forget_calibration()

    def fitted_tensors(self) -> dict[str, Tensor]:
        """What training changes in a lifted network and its guide, by name."""
        assert self.lifted is not None
        is_module = isinstance(self.guide, nn.Module)
        parameters = dict(self.guide.named_parameters()) if is_module else {}
        return fitted_tensors(self.lifted.bind(), parameters)

    def posthoc(self) -> PostHoc | None:
        """The model's post-hoc approximation, if it was measured on this very fit."""
        if self.lifted is None or (posthoc := posthoc_of(self.lifted)) is None:
            return None
        if not posthoc.suits(None if self.components is None else self.components.kind):
            return None
        return None if posthoc.fingerprint.changed(self.fitted_tensors()) else posthoc

    def check_state(self) -> None:
        """Warn, or raise, if the network is not the one that the guide was fitted with."""
        if isinstance(self.guide, nn.Module):
            self.record.warn_if_refitted(self.model, self.guide)

    @property
    def is_direct(self) -> bool:
        """Whether every member's network can be run without Pyro."""
        return all(runs_directly(member.model) for member in self.members)

    def require_direct(self, purpose: str) -> None:
        if not self.is_direct:
            raise TypeError(
                f"{purpose} needs a model made by lift, with no hooks, forward or PyroSample of "
                "its own. Use predict for any other."
            )

    def mark_fitted(self, fitted: bool = True) -> None:
        self.record.mark_fitted(self.model, self.guide, fitted)
        self.publish()

    def publish(self) -> None:
        """Bring up to date what the guide keeps in Pyro's store besides its parameters."""

    def usual_draws(self, *, export: bool = False) -> int:
        """How many draws to predict with, or to export, by default."""
        if not export:
            return USUAL_DRAWS
        return _EXPORTED_WEIGHTS if self.lifted else _EXPORTED_LATENTS

    def require_every_latent(self) -> None:
        """Raise if predictions would take from its prior a discrete latent that the rows share."""
        if self.record.rows.summed and self.stored_samples() is None:
            raise ValueError(
                f"A guide has no draws of the discrete latent {self.record.rows.summed[0]!r}, so "
                "it cannot predict. Use sample(model, data, guide=guide), which draws that too."
            )

    def caveat(self) -> str | None:
        """Why the draws' spread is not to be read as a posterior's, if that is known."""
        parts = self.guide.modules() if isinstance(self.guide, nn.Module) else ()
        if summed := self.record.rows.summed:
            return (
                f"A guide has no draws of the discrete latent {summed[0]!r}, so it comes from its "
                "prior here. Use sample, which draws it given the data."
            )
        caveats = (part.state.caveat() for part in parts if isinstance(part, EnsemblePatchGuide))
        return next(filter(None, caveats), None)

    def stored_samples(self) -> Mapping[str, Tensor] | None:
        """Each latent's draws [n, ...], if the fit is nothing but those."""
        return None

    def learned(self) -> set[Tensor]:
        """The tensors that make up the fit, without the network's own copies of its sites."""
        owners = [self.guide, self.lifted.likelihood if self.lifted else self.model]
        held = {p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()}
        return held | set(self.lifted.bind().points.values() if self.lifted else ())

    def mean_values(self) -> Mapping[str, Tensor]:
        """The centre of each site of a lifted model, if the guide has one."""
        if not isinstance(self.guide, AutoGuide):
            return {}
        with suppress(NotImplementedError), seeded(0), undisturbed(self.model, self.guide):
            return self.guide.median(None)
        return {}

    @torch.no_grad()
    def write_mean(self) -> None:
        """Give a lifted network's own weights their sites' means, unless they are frozen."""
        if (lifted := lifted_in(self.model)) is None:
            return
        runner = lifted.bind()
        names = [name for name in lifted.site_names if runner.weight(name).value.requires_grad]
        means = self.mean_values() if names and not has_own_sites(lifted.net) else {}
        lifted.prior.keep_centres(runner)
        runner.hold({name: means[name] for name in names if name in means})

    def alternatives(self) -> list[tuple["Fit", int | None]]:
        """The whole networks that the fit mixes, each as a fit and perhaps its component."""
        raise ValueError(
            "stack weighs whole networks, so it needs a guide with coupling='joint', "
            "or an ensemble of fits from gather."
        )

    def reweighted(self, weights: Tensor) -> Source:
        """A copy of the guide that gives its ``alternatives`` these weights."""
        raise NotImplementedError

    def divide(self, request: Request) -> list[Share]:
        """The request's parts, one for each of the ``members`` that gets any draws."""
        return [Share(self, request)]

    def samples(
        self, request: Request, program: Program, args: Arguments, kwargs: Keywords
    ) -> Iterator[Sample]:
        """The draws, which ``program`` is to run. They are the same each time."""
        if self.is_direct:
            self.set_up(request.seed, (None,), {})
        else:
            self.set_up(request.seed, args, kwargs)
        for seed in range(request.seed, request.seed + request.count):
            yield self.traced(self.guide, program, 1 / request.count, seed, args, kwargs)

    def traced(
        self,
        guide: Model,
        program: Program,
        weight: float,
        seed: int,
        args: Arguments,
        kwargs: Keywords,
    ) -> Sample:
        unseen = undisturbed(self.model, self.guide)
        whole = whole_plates(lengths_in((args, kwargs)))
        with seeded(seed), unseen, program.params.in_store(), whole, poutine.mask(mask=False):
            trace = poutine.trace(guide).get_trace(*args, **kwargs)
        values = {
            name: node["value"]
            for name, node in sample_nodes(trace).items()
            if not (node["is_observed"] or node["infer"].get("is_auxiliary"))
        }
        return Sample(program, values, weight, seed, tuple(values), trace)

    def set_up(self, seed: int, args: Arguments, kwargs: Keywords) -> None:
        """Call a new guide once, since its set-up takes random numbers that later calls skip."""
        with seeded(seed):
            if getattr(self.guide, "prototype_trace", True) is None:
                with poutine.block(), module_mode(self.model, training=False):
                    torch.inference_mode(False)(torch.no_grad()(self.guide))(*args, **kwargs)
                claim_entries(self.guide)

    def log_joint(
        self, batches: Sequence[Arguments], kwargs: Keywords | None = None
    ) -> AbstractContextManager[LogJoint]:
        """The model's density over the latents of our guide, valid within this context."""
        assert self.components is not None
        set_up_guide(self.guide, placement_of(self.model)(batches[0]), kwargs or {})
        program = program_of(self.model, self.record)
        return log_joint_of(self.components, program, batches, kwargs or {})

    def isolate(self) -> None:
        """Give one of Pyro's autoguides its own names: two of a class would share parameters."""
        if isinstance(self.guide, AutoGuide):
            rename_guide(self.guide, unique_name)
