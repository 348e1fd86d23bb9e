"""``Fit``: the questions that every kind of fit answers, as any Pyro guide answers them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.foreign import rename_guide, whole_plates, without_handlers
from .._core.frames import Columns
from .._core.processes import seeded
from .._core.tensors import Data, lengths_in
from .._family.components import Adaptive, Components
from .._family.whitened import WhitenedComponents
from .._program.calling import Model, lifted_in
from .._program.linearised import LinearisedProgram
from .._program.program import Program, Sample, program_of
from .._program.record import record_of
from .._program.traces import sample_nodes
from ..guide.guide import EnsemblePatchGuide
from ..network.doubt import Doubt
from ..network.layers import has_own_sites, module_mode
from ..network.lifted import LiftedModel
from ..network.likelihood import Likelihood
from ..network.store import claim_entries, undisturbed, unique_name
from .plan import Plan

Source: TypeAlias = Callable[..., object] | MCMC | Mapping[str, Tensor]
"""What gives a model's draws: a guide, an ensemble, a finished ``MCMC``, or stored samples."""
Stream = Callable[[Arguments, Data], Iterator[Sample]]
"""From the model's arguments to the draws: the same ones each time, without holding them all."""
Settings = dict[str, Any]
"""Part of a file's JSON header."""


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

    @property
    def is_sampled_network(self) -> bool:
        """Whether this is our mixture over a hand-written network's sampled layers."""
        return False

    @property
    def gains_from_averaging(self) -> bool:
        """Whether a constant rate and an average of the weights serve it better than a cosine."""
        return False

    @property
    def is_mixture(self) -> bool:
        """Whether this is a lifted network under our guide, and more than a point estimate."""
        return False

    @property
    def is_reducible(self) -> bool:
        """Whether the loss is a lifted network's, with our mixture over all of its sites."""
        return False

    @property
    def adaptive(self) -> Adaptive:
        """What ``set_spread`` scales."""
        return Adaptive()

    def set_spread(self, spread: float) -> None:
        """Scale the noise and the offsets of the gains, where there are any."""

    @property
    def is_retrofit(self) -> bool:
        return False

    def doubt(self, unfamiliarity: bool = False) -> Doubt | None:
        """What applies to this guide of the model's doubt, with or without its familiarity."""
        if self.lifted is None or (doubt := self.lifted.doubt) is None:
            return None
        if doubt.is_retrofit:  # Another guide's draws go through the same linear model.
            return Doubt(is_retrofit=True, is_linear=True) if doubt.is_linear else None
        if doubt.heads and (self.components is None or self.posterior is not None):
            return None
        doubt = doubt if unfamiliarity else replace(doubt, familiarity=None)
        wanted = doubt.heads or doubt.familiarity is not None
        return doubt if wanted and doubt.is_current(self.lifted.net) else None

    def program(self, unfamiliarity: bool = False) -> Program:
        plain = program_of(self.model, self.record)
        if self.lifted is None or not plain.is_direct or not (doubt := self.doubt(unfamiliarity)):
            return plain
        return LinearisedProgram(self.lifted, self.record, doubt)

    def require_direct(self, purpose: str) -> None:
        if not all(member.program().is_direct for member in self.members):
            raise TypeError(
                f"{purpose} needs a model made by lift, with no hooks, forward or PyroSample of "
                "its own. Use predict for any other."
            )

    def mark_fitted(self, fitted: bool = True) -> None:
        self.record.mark_fitted(self.model, self.guide, fitted)

    def usual_draws(self, *, export: bool = False) -> int:
        """How many draws to predict with, or to export, by default."""
        if self.posterior is not None:
            return 2048 if export else 512
        return 30 if not export else 200 if self.lifted else 1000

    def caveat(self) -> str | None:
        """Why the draws' spread is not to be read as a posterior's, if that is known."""
        parts = self.guide.modules() if isinstance(self.guide, nn.Module) else ()
        caveats = (part.state.caveat() for part in parts if isinstance(part, EnsemblePatchGuide))
        return next(filter(None, caveats), None)

    def learned(self) -> set[Tensor]:
        """The tensors that make up the fit, without the network's own copies of its sites."""
        owners = [self.guide, self.lifted.likelihood if self.lifted else self.model]
        held = {p for each in owners if isinstance(each, nn.Module) for p in each.parameters()}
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

    def stream(self, plan: Plan) -> Stream:
        if isinstance(self.guide, nn.Module):
            self.record.warn_if_refitted(self.model, self.guide)
        return partial(self.samples, plan, self.program(plan.unfamiliarity))

    def samples(
        self, plan: Plan, program: Program, args: Arguments, kwargs: Data
    ) -> Iterator[Sample]:
        self._set_up(plan.seed, *(((None,), {}) if program.is_direct else (args, kwargs)))
        for seed in range(plan.seed, plan.seed + plan.count):
            yield self.traced(self.guide, program, 1 / plan.count, seed, args, kwargs)

    def traced(
        self,
        guide: Model,
        program: Program,
        weight: float,
        seed: int,
        args: Arguments,
        kwargs: Data,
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

    def _set_up(self, seed: int, args: Arguments, kwargs: Data) -> None:
        """Call a new guide once, since its set-up takes random numbers that later calls skip."""
        with seeded(seed):
            if getattr(self.guide, "prototype_trace", True) is None:
                with poutine.block(), module_mode(self.model, training=False):
                    torch.inference_mode(False)(torch.no_grad()(self.guide))(*args, **kwargs)
                claim_entries(self.guide)

    def isolate(self) -> None:
        """Give one of Pyro's autoguides its own names: two of a class would share parameters."""
        if isinstance(self.guide, AutoGuide):
            rename_guide(self.guide, unique_name)

    def settings(self) -> Settings:
        """The guide's part of a file's header. It raises if the fit cannot be saved."""
        kind = type(self.guide).__name__
        if not isinstance(self.guide, nn.Module):
            raise TypeError("Only autoguides and other nn.Module guides can be saved and loaded.")
        if self.module is None:
            raise TypeError(
                f"With {kind}, the model must be lifted or an nn.Module, since its "
                "pyro.param values could not be found. Use pyro.get_param_store().save instead."
            )
        return {"kind": kind}

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The guide's state and the model's ``pyro.param``s, live."""
        return self.guide.state_dict(), {}

    def comparable(self, settings: Settings, saved: Settings) -> Settings:
        """The guide's ``settings``, with those of a file where the file decides."""
        return settings

    def expected(self, saved: Mapping[str, Tensor], settings: Settings) -> Mapping[str, Tensor]:
        """Tensors with the names and shapes that a ``saved`` state has to have."""
        self.isolate()
        if not any(True for _ in self.guide.parameters()):
            if self.lifted is None or has_own_sites(self.lifted.net):
                raise ValueError(
                    f"Call the {type(self.guide).__name__} once with data before loading it."
                )
            self._set_up(0, (None,), {})
        return self.guide.state_dict()

    def restore(
        self, state: Mapping[str, Tensor], params: dict[str, Tensor], settings: Settings
    ) -> None:
        self.guide.load_state_dict(state)
