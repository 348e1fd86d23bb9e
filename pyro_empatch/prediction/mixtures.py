"""``EnsemblePatchGuide`` as a fit."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import GLOBAL_STATE, seeded
from .._core.tensors import Keywords
from .._program.calling import Model, lifted_in
from .._program.program import Program, Sample
from ..guide.components import Components, Noise
from ..guide.guide import EnsemblePatchGuide
from ..guide.statements import GivenComponents
from ..network.fingerprint import fitted_tensors
from ..network.lifted import declare_model, is_customised
from ..network.store import loaded_entries
from .balancing import balanced_gain_noise, chosen_components, direct_draws
from .fit import Fit, Source
from .request import Request

_FEWEST_DRAWS = 5


class MixtureFit(Fit):
    def __init__(self, model: Model, guide: EnsemblePatchGuide) -> None:
        super().__init__(model, guide)
        self.state = guide.state

    @property
    def components(self) -> Components:
        return self.state.components

    def usual_draws(self, *, export: bool = False) -> int:
        """The default number of draws: one balanced round of a network's equal components."""
        if fixed := self.components.exported_draws if export else self.components.predicted_draws:
            return fixed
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
        return super().learned() - set(self.components.local_parameters().values()) | held

    def mean_values(self) -> Mapping[str, Tensor]:
        return self.guide.mean(None)

    def alternatives(self) -> list[tuple[Fit, int | None]]:
        if self.components.coupling != "joint" and self.components.num_slots != 1:
            return super().alternatives()
        return [(self, k) for k in range(self.guide.num_components)]

    def reweighted(self, weights: Tensor) -> Source:
        twin = copy.deepcopy(
            self.guide, {id(shared): shared for shared in (self.guide.model, self.record.ownership)}
        )
        twin.weights = weights
        return twin

    def fitted_tensors(self) -> dict[str, Tensor]:
        assert self.lifted is not None
        return fitted_tensors(self.lifted.bind(), self.components.learned())

    def check_state(self) -> None:
        self._heed_the_store()
        self.components.check_model(self.lifted)
        super().check_state()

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
        self, request: Request, program: Program, args: Arguments, kwargs: Keywords
    ) -> Iterator[Sample]:
        if self.guide.prototype_trace is None:
            with seeded(request.seed):
                self.state.set_up(self.guide, args, kwargs)
        components, tables = self.components, self.state.statistics(self.guide)
        device, is_point = components.like.device, not components.noisy_sites("real")
        noise: Noise = "all" if request.equal_weights else "real"
        if not request.noisy:
            noise = "none"
        noisy = components.noisy_sites(noise)
        whole = self.posterior is not None and not self.state.given_plates
        direct = (self.is_direct or whole) and not is_customised(self.guide, EnsemblePatchGuide)
        varying = tuple(name for name in components.keys if name in (*noisy, *components.patch))
        random = bool(noisy) or noise == "all"
        if not (random or lifted_in(self.model)):  # Points need many draws too, for new groups.
            program.trace(
                self.traced(self.guide, program, 1, request.seed, args, kwargs), args, kwargs
            )
            random = program.drew_from_prior
        chosen = chosen_components(components, request, random)

        def statistics(index: Tensor) -> dict[str, Tensor]:
            return {name: rows[index][0] for name, rows in tables.items()}

        if direct:
            draws = direct_draws(components, request, noise, chosen)
            for seed, (index, weight, values) in enumerate(draws, request.seed):
                rest = None, index, is_point, statistics(index)
                yield Sample(program, values, weight, seed, varying, *rest)
            return
        normals = balanced_gain_noise(components, request)
        for seed, (index, weight) in enumerate(chosen, request.seed):
            index, given = index.to(device), next(normals, None)
            guide = GivenComponents(components, noise, index, statistics(index), given)(self.guide)
            sample = self.traced(guide, program, weight, seed, args, kwargs)
            yield replace(sample, index=index, is_point=is_point, statistics=statistics(index))

    def isolate(self) -> None:
        """Do nothing: its parameters' names are unique already."""
