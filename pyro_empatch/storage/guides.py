"""A guide's part of a file: for any guide that is a module, and for ours."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._core.file import Settings, Tensors
from .._core.foreign import stored_params
from ..guide.components import Adaptive, Components, Resampled, escape
from ..guide.guide import EnsemblePatchGuide
from ..guide.mixture import Mixture
from ..guide.state import GuideState
from ..network.gains import split_factor
from ..network.layers import has_own_sites
from ..network.lifted import LiftedModel
from ..prediction.fit import Fit

_IN_THE_HEADER = ("resampling", "data", "temperatures")


def guide_format(fit: Fit) -> "ModuleFormat":
    return MixtureFormat(fit) if isinstance(fit.guide, EnsemblePatchGuide) else ModuleFormat(fit)


class ModuleFormat:
    """The guide of a ``fit`` as its ``state_dict``."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.guide = fit, fit.guide

    def settings(self) -> Settings:
        """The guide's part of the header. It raises if the fit cannot be saved."""
        kind = type(self.guide).__name__
        if not isinstance(self.guide, nn.Module):
            raise TypeError("Only autoguides and other nn.Module guides can be saved and loaded.")
        if self.fit.module is None:
            raise TypeError(
                f"With {kind}, the model must be lifted or an nn.Module, since its "
                "pyro.param values could not be found. Use pyro.get_param_store().save instead."
            )
        return {"kind": kind}

    def tensors(self) -> tuple[Tensors, Tensors]:
        """The guide's state and the model's ``pyro.param``s, live."""
        return self.guide.state_dict(), {}

    def comparable(self, saved: Settings) -> Settings:
        """Its ``settings``, with the ``saved`` ones where the file decides."""
        return self.settings()

    def expected(self, saved: Tensors, settings: Settings) -> Mapping[str, Tensor]:
        """Tensors with the names and shapes that a ``saved`` state has to have."""
        self.fit.isolate()
        if next(self.guide.parameters(), None) is None:
            if self.fit.lifted is None or has_own_sites(self.fit.lifted.net):
                raise ValueError(
                    f"Call the {type(self.guide).__name__} once with data before loading it."
                )
            self.fit.set_up(0, (None,), {})
        return self.guide.state_dict()

    def restore(self, state: Tensors, params: Tensors, settings: Settings) -> None:
        self.guide.load_state_dict(state)


class MixtureFormat(ModuleFormat):
    """An ``EnsemblePatchGuide``, whose options and sites are in the header."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.state: GuideState = fit.guide.state

    def settings(self) -> Settings:
        if self.fit.module is None and self.state.loose_buffers:
            raise TypeError(
                "The model is a function that runs a network with buffers, such as BatchNorm's "
                "statistics, which would be lost. Make it a PyroModule that owns the network."
            )
        components = self.state.components
        seed, bootstrapped = components.resampled or (None, False)
        return {
            "kind": components.kind,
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

    def tensors(self) -> tuple[Tensors, Tensors]:
        state = {k: t for k, t in self.guide.state_dict().items() if k not in _IN_THE_HEADER}
        store = stored_params() | self.fit.record.params.values
        names = [] if self.fit.module is not None else self.state.param_names
        if lost := [name for name in names if name not in store]:
            raise ValueError(
                f"The model's parameters {lost[:3]} are no longer in Pyro's param store. "
                "Save before calling clear_param_store."
            )
        return state, {name: store[name] for name in names} | self.state.loaded_params

    def comparable(self, saved: Settings) -> Settings:
        settings = self.settings()
        if not self.state.is_automatic or not saved["kind"].startswith(Components.kind):
            return settings
        return saved | {"num_components": self.state.chosen_count or saved["num_components"]}

    def expected(self, saved: Tensors, settings: Settings) -> Mapping[str, Tensor]:
        """The shapes to expect. The file decides on the factors, and on which sites have copies."""
        components = self.state.components
        count = settings["num_components"] - int(components.pin_zero)
        shapes = {k: m.shape[1:] for k, m in components.learned().items() if not split_factor(k)}
        if not shapes:
            return saved
        if isinstance(lifted := self.fit.module, LiftedModel):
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

    def restore(self, state: Tensors, params: Tensors, settings: Settings) -> None:
        count, seed = settings["num_components"], settings["resampling_seed"]
        self.state.conform(self.guide, settings["kind"].endswith("posterior"), count)
        components = self.state.components
        components.coupling, components.density = settings["coupling"], settings["density"]
        components.per_example = settings["per_example"]
        components.mixture = Mixture(count, None, settings["sigma"])
        components.shared, components.adaptive = settings["shared"], Adaptive(*settings["adaptive"])
        means = {name: state[escape(name)] for name in settings["latents"]}
        components.adopt(means, settings["patch"])
        automatic, self.state.is_automatic = self.state.is_automatic, False  # It has conformed.
        self.guide.load_state_dict(state)
        self.state.is_automatic = automatic
        components.resampled = None if seed is None else Resampled(seed, settings["bootstrapped"])
        self.state.real_supports, self.state.loaded_params = settings["real_supports"], params
        self.state.restore_params(self.guide)
