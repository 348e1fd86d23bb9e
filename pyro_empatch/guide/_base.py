"""The guide's state: its set-up, its parameters, and copying them."""

import copy
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from .._data.memory import require_memory
from .._family.coupling import Slots, assign_slots, check_coupling
from .._family.mixture import Mixture
from ..network._calling import Model
from ..network._layers import batch_norms
from ..network._lifted import WEIGHT_KEY, LiftedModel
from ..network._param_store import declare, unique_name
from ..network._selection import Sites, select_sites
from ._sites import Site, describe, survey
from ._start import check_init_names, default_spread, spreads, start_means, start_value

DEFAULT_SIGMA = 1e-6
DENSITIES = ("component", "mixture")


def escape(name: str) -> str:
    """A site's name as a key of the ``state_dict``, whatever attribute it might collide with."""
    return "[" + name.replace("%", "%25").replace(":", "%3A").replace(".", ":") + "]"


def unescape(key: str) -> str:
    return key[1:-1].replace(":", ".").replace("%3A", ":").replace("%25", "%")


class GuideState(AutoGuide):
    """Everything about ``EnsemblePatchGuide`` but its distribution."""

    def __init__(
        self,
        model: Model,
        num_components: int,
        *,
        sites: Sites | None,
        weights: Sequence[float] | Tensor | None,
        sigma: float,
        coupling: str,
        init_loc_fn: Callable[[Any], Tensor] | None,
        init_spread: float | None,
        create_plates: Callable[..., Any] | None,
        per_example: bool | None,
        density: str,
        pin_zero: bool,
    ) -> None:
        if not callable(model) or (
            isinstance(model, nn.Module) and type(model).__module__.startswith("torch")
        ):
            raise TypeError("The guide needs a Pyro model. Make one from a network with lift().")
        super().__init__(model, create_plates=create_plates)
        self._mixture = Mixture(num_components, weights, sigma)
        check_coupling(coupling)
        if init_spread is not None and not 0 <= init_spread < math.inf:
            raise ValueError(f"init_spread must be finite and not negative, not {init_spread!r}.")
        if density not in DENSITIES:
            raise ValueError(f"density must be one of {DENSITIES}, not {density!r}.")
        if density == "mixture" and sigma == 0:
            raise ValueError("density='mixture' needs a sigma above 0: points have no density.")
        if pin_zero and num_components < 2:
            raise ValueError("pin_zero needs num_components of at least 2: one is not learned.")
        self._coupling, self._density, self._pin_zero = coupling, density, pin_zero
        self._per_example = per_example
        self._options: dict[str, Any] = {"sites": sites, "init": init_loc_fn, "spread": init_spread}
        self._prefix = unique_name(type(self).__name__)
        self._sites: dict[str, Site] = {}
        self._patch: list[str] = []
        self._slots: dict[str, Slots] = {}
        self._num_slots = 0
        self._locs: dict[str, Tensor] = {}
        self._param_names: list[str] = []
        self._loaded_params: dict[str, Tensor] = {}
        self._loose_buffers = False
        self._real_supports = False
        self._statistics: dict[str, Tensor] = {}
        # The last draw's index and rows. A change of length would make torch.compile start again.
        self._latest: list[Any] = [None, None]
        self._resampling_seed: int | None = None
        self._bootstrapped = False
        if isinstance(model, LiftedModel) and not model._has_own_sites:
            self._setup_prototype(None)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        init = self._options["init"]
        with torch.inference_mode(False), torch.no_grad():
            found = survey(self.model, partial(start_value, init), args, kwargs, self._locs or None)
            if not found.nodes:
                raise ValueError("The model has no latent sample site for the guide to fit.")
            check_init_names(init, found.nodes)
            sites = {name: describe(node) for name, node in found.nodes.items()}
            if self._locs:
                self._check_loaded(sites)
            else:
                self._start(sites, found.nodes)
        self._sites = sites
        self._real_supports = all(site.transform is None for site in sites.values())
        self._param_names, self._loose_buffers = found.param_names, found.loose_buffers
        self._assign_slots()
        self._prototype_frames = found.frames
        # Pyro's own prototype keeps the first batch. This one keeps only the names.
        self.prototype_trace = poutine.Trace()
        for name, node in found.nodes.items():
            kept = {key: node[key] for key in ("type", "name", "is_observed", "cond_indep_stack")}
            self.prototype_trace.add_node(name, **kept, infer={})
        self._options = {}
        self._restore_params()

    def _start(self, sites: dict[str, Site], nodes: dict[str, Any]) -> None:
        patch = self._choose_patch(nodes)
        first = next(iter(nodes.values()))["value"]
        size = sum(math.prod(sites[name].shape) for name in patch) * first.element_size()
        require_memory(
            4 * size * self._mixture.num_components,
            f"{self._mixture.num_components:,} components, with gradients and Adam's state,",
            "Lower num_components, or patch less, as with sites='norm'.",
            first.device,
        )
        spread, init = self._options["spread"], self._options["init"]
        if spread is None:
            spread = default_spread(self.model, sites, patch)
        each = spreads(sites, patch, spread)
        one = torch.ones(1)
        weights = self._mixture.weights[int(self._pin_zero) :]
        locs = {
            name: start_means(
                site, nodes, weights / weights.sum() if name in patch else one, init, each[name]
            )
            for name, site in sites.items()
        }
        self._per_example = self._resolve_per_example(patch, sites, nodes)
        self._adopt(locs, patch)

    def _choose_patch(self, nodes: dict[str, Any]) -> list[str]:
        weights = {name: node["infer"].get(WEIGHT_KEY) for name, node in nodes.items()}
        sites, model = self._options["sites"], self.model
        if sites is not None:
            return select_sites(sites, weights)
        all_lifted = isinstance(model, LiftedModel) and not (model._points or model._has_own_sites)
        if all_lifted and any(w.role != "other" for w in weights.values()):
            if not model._output_layers and any(w.value.dim() > 1 for w in weights.values()):
                raise ValueError(
                    "The network's output layer is ambiguous, so the patch is too. "
                    "Pass output= to lift, or sites= to the guide."
                )
            return select_sites("patch", weights)
        return list(nodes)

    def _resolve_per_example(
        self, patch: list[str], sites: dict[str, Site], nodes: dict[str, Any]
    ) -> bool:
        """By default, exactly where BatchNorm needs it and it is cheap."""
        weights = [nodes[name]["infer"].get(WEIGHT_KEY) for name in patch]
        if self._per_example and None in weights:
            raise ValueError("per_example=True needs the patch to be sites made by lift().")
        if self._per_example is not None or None in weights:
            return bool(self._per_example)
        if isinstance(self.model, LiftedModel):
            normalises = bool(self.model._batch_norms)
        else:
            normalises = any(batch_norms(weight.module) for weight in weights)
        cheap = all(sites[name].role != "other" for name in patch)
        return normalises and cheap and self._mixture.num_components > 1

    def _adopt(self, locs: Mapping[str, Tensor], patch: Sequence[str]) -> None:
        """Take ``locs`` as the learned means, keeping any parameter whose shape still fits."""
        self._patch = list(patch)
        for name, value in locs.items():
            if name in self._locs and self._locs[name].shape == value.shape:
                self._locs[name].detach().copy_(value)
            else:
                like = self._locs.get(name, value)
                parameter = nn.Parameter(value.detach().to(like, copy=True))
                self._locs[name] = self._parameters[escape(name)] = parameter
        if self._sites:
            self._assign_slots()

    def _assign_slots(self) -> None:
        shapes = {name: self._sites[name].shape for name in self._patch}
        layers = {name: self._sites[name].layer for name in self._patch}
        self._slots, self._num_slots = assign_slots(self._coupling, shapes, layers)

    def _check_loaded(self, sites: dict[str, Site]) -> None:
        for name in self._locs.keys() | sites.keys():
            saved = tuple(self._locs[name].shape[1:]) if name in self._locs else "nothing"
            wanted = sites[name].shape if name in sites else "nothing"
            if saved != wanted:
                raise ValueError(
                    f"The loaded state does not fit the model: for the site {name!r} it holds "
                    f"{saved}, and the model needs {wanted}. Load it into the model it came from."
                )

    def _restore_params(self) -> None:
        """Give a hand-written model's ``pyro.param``s their loaded values, once they exist."""
        store = pyro.get_param_store()._params
        for name in [name for name in self._loaded_params if name in store]:
            store[name].detach().copy_(self._loaded_params.pop(name))

    def _prepare(self, *args: Any, **kwargs: Any) -> None:
        """Set up if need be, follow the network's device and type, and declare the parameters."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        self._follow_network()
        declare(self._prefix, self._locs.items())

    def _follow_network(self) -> None:
        if isinstance(self.model, LiftedModel):
            place, own = self.model._placement(), next(iter(self._locs.values()))
            if place.device is not None and (own.device, own.dtype) != (place.device, place.dtype):
                with torch.inference_mode(False):
                    self.to(device=place.device, dtype=place.dtype)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._locs = {unescape(key): value for key, value in self._parameters.items()}
        self._statistics = {name: fn(value) for name, value in self._statistics.items()}
        return self

    def _iterate_means(self) -> Iterator[tuple[str, Tensor]]:
        for name, loc in self._locs.items():
            pinned = self._pin_zero and name in self._patch
            yield name, torch.cat([torch.zeros_like(loc[:1]), loc]) if pinned else loc

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weights"] = self._mixture.weights.clone()
        for name, value in self._statistics.items():
            destination[f"{prefix}statistics.{name}"] = value

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        own = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        locs = {unescape(key): value for key, value in own.items() if key.startswith("[")}
        if locs and not self._locs:  # A hand-written model that has not run yet.
            most = max(map(len, locs.values()))
            self._adopt(locs, [name for name, value in locs.items() if len(value) == most])
        if "weights" in own:
            self._mixture = Mixture(
                self._mixture.num_components, own["weights"], self._mixture.sigma
            )
        self._statistics = {
            key.removeprefix("statistics."): value.to(next(iter(self._locs.values())), copy=True)
            for key, value in own.items()
            if key.startswith("statistics.")
        }
        rest = {prefix + k: v for k, v in own.items() if k.partition(".")[0] not in _EXTRA_STATE}
        super()._load_from_state_dict(rest, prefix, *args)

    def _state(self) -> dict[str, Any]:
        # AutoGuide.__getstate__ would drop the model from the live guide.
        transient: dict[str, Any] = {"master": None, "plates": {}, "_latest": [None, None]}
        return {**nn.Module.__getstate__(self), **transient}

    def __getstate__(self) -> dict[str, Any]:
        state = self._state()
        if not isinstance(self.model, nn.Module):
            try:
                pickle.dumps(self.model)
            except (pickle.PicklingError, AttributeError, TypeError):
                state["_model"] = (None,)  # A closure. A guide that is set up draws without it.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prefix = unique_name(type(self).__name__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state(), memo))
        return twin


_EXTRA_STATE = ("weights", "statistics")
