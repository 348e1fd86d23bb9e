"""Our guide as a fit: its mixture, and the single Gaussian of a retrofit."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.foreign import stored_params
from .._core.processes import GLOBAL_STATE, seeded
from .._core.tensors import Data
from .._family.components import Adaptive, Components, Noise, Resampled, escape
from .._family.mixture import Mixture
from .._family.scales import ScaledComponents
from .._program.calling import Model, lifted_in
from .._program.linearised import LinearisedProgram
from .._program.program import Program, Sample
from ..guide.guide import EnsemblePatchGuide
from ..guide.statements import Planned
from ..network.doubt import Doubt
from ..network.gains import split_factor
from ..network.layers import has_own_sites
from ..network.lifted import LiftedModel, declare_model, is_customised
from ..network.store import loaded_entries
from .fit import Fit, Settings, Source, Stream
from .plan import (
    LOGIT_DRAWS,
    Plan,
    balanced_gain_noise,
    direct_draws,
    logit_normals,
    planned_components,
)

RETROFIT = "EnsemblePatchGuide.retrofit"
_CACHE_SIZE = 2**22
_FEWEST_DRAWS = 5


class MixtureFit(Fit):
    def __init__(self, model: Model, guide: EnsemblePatchGuide) -> None:
        super().__init__(model, guide)
        self.state = guide.state

    @property
    def components(self) -> Components:
        return self.state.components

    @property
    def is_mixture(self) -> bool:
        varies = self.components.mixture.num_components > 1 or bool(self.components.gains())
        return self.lifted is not None and varies

    @property
    def is_sampled_network(self) -> bool:
        components = self.components
        sites = (components.sites[name] for name in components.patch if name in components.sites)
        layers = {s.layer for s in sites if s.name.endswith(".weight") and len(s.shape) > 1}
        varies = self.posterior is None and components.mixture.num_components > 1
        return self.lifted is None and varies and len(layers) > 1

    @property
    def gains_from_averaging(self) -> bool:
        # Free components that take turns learn in one step of K, and need the time to settle.
        return self.is_mixture and bool(self.components.per_example or self.components.gains())

    @property
    def is_reducible(self) -> bool:
        if self.lifted is None or self.posterior is not None or has_own_sites(self.lifted.net):
            return False
        sites = (name for name, site in self.components.sites.items() if site.role != "factor")
        return tuple(sites) == self.lifted.site_names

    @property
    def adaptive(self) -> Adaptive:
        return self.components.adaptive

    def set_spread(self, spread: float) -> None:
        self.components.set_spread(spread)

    def usual_draws(self, *, export: bool = False) -> int:
        """The default number of draws: one balanced round of a network's equal components."""
        mixture = self.components.mixture
        even = bool((mixture.weights == mixture.weights[0]).all())
        balanced = self.components.special_sigmas().keys() & self.components.gains()
        even &= self.components.noisy_sites("real").keys() <= balanced
        if export or not (self.lifted and even) or self.components.pin_zero:
            return super().usual_draws(export=export)
        return mixture.num_components * math.ceil(_FEWEST_DRAWS / mixture.num_components)

    def learned(self) -> set[Tensor]:
        coordinates = (
            self.posterior.whitening().tensors()
            if self.posterior and self.posterior.is_whitened
            else {}
        )
        held = {self.guide.get_buffer(name) for name in coordinates}
        return super().learned() - set(self.components.frame().values()) | held

    def mean_values(self) -> Mapping[str, Tensor]:
        return self.guide.mean(None)

    def alternatives(self) -> list[tuple[Fit, int | None]]:
        if self.components.coupling != "joint" and self.components.num_slots != 1:
            return super().alternatives()
        return [(self, k) for k in range(self.guide.num_components)]

    def reweighted(self, weights: Tensor) -> Source:
        twin = copy.deepcopy(
            self.guide, {id(each): each for each in (self.guide.model, self.record.tenancy)}
        )
        twin.weights = weights
        return twin

    def stream(self, plan: Plan) -> Stream:
        self._heed_the_store()
        fresh, cache = super().stream(plan), list[Sample]()

        def cached(args: Arguments, kwargs: Data) -> Iterator[Sample]:
            """Draws that do not depend on the data are kept for the next batch, if small."""
            kept, size = [], 0.0
            for sample in cache or fresh(args, kwargs):
                varying = (sample.values[name].numel() for name in sample.varying)
                size += math.inf if sample.trace else sum(varying)
                kept += [sample] * (size <= _CACHE_SIZE)
                yield sample
            cache[:] = kept if size <= _CACHE_SIZE else []

        return cached

    def _heed_the_store(self) -> None:
        """Finish a ``ParamStore.load``, or say that its values will never reach this guide."""
        with GLOBAL_STATE:
            loaded = [name.partition(".") for name in loaded_entries()]
            prefixes = {prefix for prefix, _, site in loaded if site in self.components.keys}
            if self.state.prefix in prefixes:
                self.state.declare(self.guide)
                if self.lifted is not None:
                    declare_model(self.lifted, self.lifted.bind())
            elif not self.record.was_fitted and not self.state.is_declared():
                for prefix in prefixes:
                    if prefix.rpartition("_")[0] == type(self.guide).__name__:
                        warnings.warn(
                            f"Pyro's param store holds the loaded weights of {prefix}, but this "
                            f"guide is {self.state.prefix} and has not been trained. Names count "
                            "the guides built in a process, so use pyro_empatch.save and load.",
                            stacklevel=2,
                        )

    def samples(
        self, plan: Plan, program: Program, args: Arguments, kwargs: Data
    ) -> Iterator[Sample]:
        if self.guide.prototype_trace is None:
            with seeded(plan.seed):
                self.state.set_up(self.guide, args, kwargs)
        components, tables = self.components, self.state.statistics(self.guide)
        device, is_point = components.like.device, not components.noisy_sites("real")
        noise: Noise = "none" if plan.centres else "real" if plan.exact else "all"
        noisy = components.noisy_sites(noise)
        whole = self.posterior is not None and not self.state.given_plates
        direct = (program.is_direct or whole) and not is_customised(self.guide, EnsemblePatchGuide)
        varying = tuple(name for name in components.keys if name in (*noisy, *components.patch))
        random = bool(noisy) or noise == "all"
        if not (random or lifted_in(self.model)):  # Points need many draws too, for new groups.
            program.trace(
                self.traced(self.guide, program, 1, plan.seed, args, kwargs), args, kwargs
            )
            random = program.drew_from_prior
        chosen = planned_components(components, plan, random)

        def statistics(index: Tensor) -> dict[str, Tensor]:
            return {name: rows[index][0] for name, rows in tables.items()}

        if direct:
            draws = direct_draws(components, plan, noise, chosen)
            for seed, (index, weight, values) in enumerate(draws, plan.seed):
                rest = None, index, is_point, statistics(index)
                yield Sample(program, values, weight, seed, varying, *rest)
            return
        normals = balanced_gain_noise(components, plan)
        for seed, (index, weight) in enumerate(chosen, plan.seed):
            index, given = index.to(device), next(normals, None)
            guide = Planned(components, noise, index, statistics(index), given)(self.guide)
            sample = self.traced(guide, program, weight, seed, args, kwargs)
            yield replace(sample, index=index, is_point=is_point, statistics=statistics(index))

    def isolate(self) -> None:
        """Do nothing: its parameters' names are unique already."""

    def settings(self) -> Settings:
        if self.module is None and self.state.loose_buffers:
            raise TypeError(
                "The model is a function that runs a network with buffers, such as BatchNorm's "
                "statistics, which would be lost. Make it a PyroModule that owns the network."
            )
        components = self.components
        seed, bootstrapped = components.resampled or (None, False)
        return {
            "kind": "EnsemblePatchGuide" + ".posterior" * (self.posterior is not None),
            "num_components": components.mixture.num_components,
            "sigma": components.mixture.sigma,
            "pin_zero": components.pin_zero,
            "latents": list(components.keys),
            "patch": components.patch,
            "real_supports": self.state.real_supports,
            "coupling": components.coupling,
            "density": components.density,
            "per_example": components.per_example,
            "shared": components.shared,
            "adaptive": components.adaptive,
            "resampling_seed": seed,
            "bootstrapped": bootstrapped,
        }

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        state, store = self.guide.state_dict(), stored_params() | self.record.params.values
        in_header = ("resampling", "data", "temperatures")
        state = {key: value for key, value in state.items() if key not in in_header}
        names = [] if self.module is not None else self.state.param_names
        lost = [name for name in names if name not in store]
        if lost:
            raise ValueError(
                f"The model's parameters {lost[:3]} are no longer in Pyro's param store. "
                "Save before calling clear_param_store."
            )
        return state, {name: store[name] for name in names} | self.state.loaded_params

    def comparable(self, settings: Settings, saved: Settings) -> Settings:
        if not self.state.is_automatic or not saved["kind"].startswith("EnsemblePatchGuide"):
            return settings
        return saved | {"num_components": self.state.chosen_count or saved["num_components"]}

    def expected(self, saved: Mapping[str, Tensor], settings: Settings) -> Mapping[str, Tensor]:
        """The shapes to expect. The file decides on the factors, and on which sites have copies."""
        components, count = self.components, settings["num_components"] - self.components.pin_zero
        shapes = {k: m.shape[1:] for k, m in components.learned().items() if not split_factor(k)}
        if not shapes:
            return saved
        if isinstance(lifted := self.module, LiftedModel):
            factors = {k: saved[escape(k)] for k in settings["latents"] if split_factor(k)}
            shapes |= {
                k: shape for k, shape in lifted.bind().shapes(factors).items() if k in factors
            }
        means = {
            escape(name): torch.empty(
                count if name in settings["patch"] else 1, *shape, device="meta"
            )
            for name, shape in shapes.items()
        }
        return {key: value for key, value in saved.items() if not key.startswith("[")} | means

    def restore(
        self, state: Mapping[str, Tensor], params: dict[str, Tensor], settings: Settings
    ) -> None:
        self.state.conform(
            self.guide, settings["kind"].endswith("posterior"), settings["num_components"]
        )
        components, seed = self.components, settings["resampling_seed"]
        components.coupling, components.density = settings["coupling"], settings["density"]
        components.per_example = settings["per_example"]
        components.mixture = Mixture(settings["num_components"], None, settings["sigma"])
        components.shared, components.adaptive = settings["shared"], Adaptive(*settings["adaptive"])
        components.adopt(
            {name: state[escape(name)] for name in settings["latents"]}, settings["patch"]
        )
        automatic, self.state.is_automatic = self.state.is_automatic, False  # It has conformed.
        self.guide.load_state_dict(state)
        self.state.is_automatic = automatic
        components.resampled = None if seed is None else Resampled(seed, settings["bootstrapped"])
        self.state.real_supports, self.state.loaded_params = settings["real_supports"], params
        self.state.restore_params(self.guide)


class RetrofitFit(MixtureFit):
    """A retrofit. Where any draws will do, its spread goes on the outputs and not the weights."""

    @property
    def is_retrofit(self) -> bool:
        return True

    @property
    def is_reducible(self) -> bool:
        return False

    def doubt(self, unfamiliarity: bool = False) -> Doubt | None:
        if self.lifted is None or (doubt := self.lifted.doubt) is None or not doubt.is_retrofit:
            raise ValueError("A guide from retrofit needs the model that came with it.")
        scale = cast(ScaledComponents, self.components).whitening()
        heads = {site: replace(each, scale=scale) for site, each in doubt.heads.items()}
        return replace(doubt, heads=heads, familiarity=doubt.familiarity if unfamiliarity else None)

    def usual_draws(self, *, export: bool = False) -> int:
        return 200 if export else LOGIT_DRAWS

    def samples(
        self, plan: Plan, program: Program, args: Arguments, kwargs: Data
    ) -> Iterator[Sample]:
        if not (plan.exact and isinstance(program, LinearisedProgram)):
            yield from super().samples(plan, program, args, kwargs)
            return
        self.state.declare(self.guide)
        values = {name: means.detach()[0] for name, means in self.components.means().items()}
        (head,), like = program.doubt.heads.values(), self.components.like
        mean = Sample(
            program, values, 1.0, plan.seed, (), None, like.new_zeros(1), is_marginal=True
        )
        if not head.classes:
            yield mean
        for normal in logit_normals(plan.count * head.classes, head.width, plan.seed):
            yield replace(mean, weight=1 / plan.count, normal=normal.to(like))

    def settings(self) -> Settings:
        return super().settings() | {"kind": RETROFIT}
