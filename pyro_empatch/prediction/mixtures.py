"""``EnsemblePatchGuide`` as a fit."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from .._core.batches import Arguments
from .._core.frames import Columns
from .._core.processes import seeded
from .._core.tensors import Keywords
from .._program.arguments import Model
from .._program.calling import lifted_in
from .._program.program import Program, Sample
from ..guide.components import Components, Noise
from ..guide.declaring import heed_the_store, publish_extras
from ..guide.guide import EnsemblePatchGuide
from ..guide.setting_up import set_up_guide
from ..guide.statements import GivenComponents
from ..guide.stored import stored_columns
from ..guide.whitened import WhitenedComponents
from ..network.fingerprint import fitted_tensors
from ..network.lifted import is_customised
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

    @property
    def columns(self) -> Columns:
        """Frames are read before the model first runs, so a fit in Pyro's store lends its own."""
        columns = super().columns
        if self.state.heeds_store and not (self.components.keys or columns.known):
            columns.known = stored_columns()
        return columns

    def usual_draws(self, *, export: bool = False) -> int:
        """The default number of draws: one balanced round of a network's equal components."""
        # Until its model has run, a guide is most likely to become a posterior.
        kind = (
            WhitenedComponents
            if self.state.is_automatic and not self.components.keys
            else self.components
        )
        if fixed := kind.exported_draws if export else kind.predicted_draws:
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

    def publish(self) -> None:
        publish_extras(self.guide)

    def check_state(self) -> None:
        heed_the_store(self.guide)
        self.components.check_model(self.lifted)
        super().check_state()

    def samples(
        self, request: Request, program: Program, args: Arguments, kwargs: Keywords
    ) -> Iterator[Sample]:
        if not self.state.is_set_up(self.guide):
            with seeded(request.seed):
                set_up_guide(self.guide, args, kwargs, only_reads=True)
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
