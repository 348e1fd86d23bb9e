"""``EnsemblePatchGuide``: q(θ) = Σ_k p_k N(M_k, σ²)."""

import copy
import math
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Self, TypedDict, Unpack

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.foreign import (
    buffer_table,
    create_plates,
    guide_state,
    parameter_table,
    set_model,
    without_handlers,
)
from .._core.tensors import Data, Keywords
from .._program.arguments import Model, accepts, signature_of
from .._program.record import record_of
from ..network.gains import Gains
from ..network.layers import has_own_sites
from ..network.lifted import LiftedModel, is_customised
from ..network.selection import Sites
from ..network.store import unique_name
from .components import Components, Density
from .declaring import declare_guide
from .inspection import InitLoc, given_subsamples
from .marginals import Marginal, Simulated
from .mixture import Coupling, Mixture, Weights
from .setting_up import prepare, set_up_guide
from .start import INIT_SCALE, Sigma, Start
from .state import MIXTURE_COMPONENTS, POINT_SIGMA, POSTERIOR_COMPONENTS, GuideState
from .statements import SameRows, draw_components, sample_density, sample_site, subsample_weights
from .stored import KIND
from .summary import as_table, summarise_guide


class GuideOptions(TypedDict, total=False):
    """The options that ``map`` and ``dropout`` pass on to the constructor."""

    sites: Sites | None
    sigma: Sigma
    coupling: Coupling | None
    init_loc_fn: InitLoc | None
    init_spread: float | None
    create_plates: Callable[..., object] | None
    per_example: bool | None
    density: Density
    gains: Gains


class EnsemblePatchGuide(AutoGuide):
    """A mixture with fixed weights and fixed scale over a patch of a model's latents.

    Only the means are learned. Each call draws components and never enumerates them, so with a
    ``N(0, s²)`` prior ``Trace_ELBO`` estimates ``loss + Σ_k p_k ‖M_k‖² / (2s²)`` plus a constant.

    That is for networks: a lifted one, a torch module with a sampled hidden layer, or any model for
    which you give a keyword option that ``AutoNormal`` lacks. Every other model gets
    ``posterior``'s guide, which learns its scale too.

    :param num_components: 5 by default, and 64 for a posterior.
    :param sites: the latents that get the mixture, in the terms of ``lift``; every other latent
        gets one component. By default the lifted sites (the patch, where all are lifted), or
        every latent of a hand-written model.
    :param weights: the components' probabilities; equal by default.
    :param sigma: every site's scale in unconstrained space, or a mapping from what ``sites``
        takes to scales. With 0 the components are points with no density or Jacobian, as in
        ``AutoDelta``. By default it is 1e-6, but on the input gains, where ``fit`` sets it.
    :param coupling: what shares a draw: ``"joint"``, ``"layer"``, ``"unit"`` or ``"element"``.
        By default each layer; or all, where they are a ``PyroModule``'s hidden matrices.
    :param init_loc_fn: called once for each component. By default a lifted network's own
        weights, or else the centre of the prior.
    :param init_scale: the standard deviation with which a posterior's search starts. A fixed σ has
        no use for it.
    :param init_spread: how far apart the components start, relative to each site's own size.
        By default ``fit`` sets that of the gains; it is 0.1 for norms, and else 0.3.
    :param gains: give each linear and convolution layer of a lifted network gains on its
        ``"inputs"``, its ``"outputs"`` or ``"both"``, as further sites; or ``None``. By default
        on the inputs, unless the sites are chosen or the backbone is frozen. The components of
        the default patch then differ in these gains alone.
    :param per_example: in training, give each row of a batch its own component. By default,
        where a lifted network has gains or BatchNorm.
    :param density: score the drawn ``"component"``, or the whole ``"mixture"``, which makes
        components within a few σ repel each other.
    :param pin_zero: hold the first component at zero, as ``dropout`` does.
    """

    def __init__(
        self,
        model: Model,
        num_components: int | None = None,
        *,
        sites: Sites | None = None,
        weights: Weights = None,
        sigma: Sigma = None,
        coupling: Coupling | None = None,
        init_loc_fn: InitLoc | None = None,
        init_scale: float = INIT_SCALE,
        init_spread: float | None = None,
        create_plates: Callable[..., object] | None = None,
        per_example: bool | None = None,
        density: Density = "component",
        pin_zero: bool = False,
        gains: Gains = "auto",
    ) -> None:
        if init_spread is not None and not 0 <= init_spread < math.inf:
            raise ValueError(f"init_spread must be finite and not negative, not {init_spread!r}.")
        super().__init__(model, create_plates=create_plates)
        usual = POINT_SIGMA if sigma is None or isinstance(sigma, Mapping) else sigma
        count = MIXTURE_COMPONENTS if num_components is None else num_components
        mixture, table = Mixture(count, weights, usual), parameter_table(self)
        components = Components(table, mixture, coupling or "layer", density, pin_zero, per_example)
        start = Start(sites, init_loc_fn, init_spread, gains, sigma, coupling, init_scale)
        self.state = GuideState(components, start, unique_name(KIND))
        of_the_mixture = (sites, weights, sigma, coupling, init_spread, per_example)
        is_usual = (density, pin_zero, gains) == ("component", False, "auto")
        self.state.is_automatic = is_usual and all(option is None for option in of_the_mixture)
        self.state.chosen_count = num_components
        record_of(self).ownership.announces = True
        self.register_state_dict_post_hook(_add_state)
        self.register_load_state_dict_pre_hook(_take_state)
        self._set_up_early()

    @classmethod
    def map(cls, model: Model, **options: Unpack[GuideOptions]) -> Self:
        """MAP estimation: one point, as in ``AutoDelta``. ``options`` are the constructor's."""
        defaults: GuideOptions = {"sigma": 0.0, "sites": "all"}
        return cls(model, 1, **(defaults | options))

    @classmethod
    def dropout(cls, model: Model, p: float = 0.1, **options: Unpack[GuideOptions]) -> Self:
        """MC dropout: each unit of the patch is zero with probability ``p``, and else learned.

        :param options: the constructor's other ones.
        """
        if not 0 <= p < 1:
            raise ValueError(f"The dropout rate p must be at least 0 and below 1, not {p!r}.")
        if isinstance(model, LiftedModel) and "sites" not in options:
            roles = model.site_map.roles
            options["sites"] = [name for name, role in roles.items() if role != "output"] or None
        defaults: GuideOptions = {"sigma": 0.0, "coupling": "unit"}
        return cls(model, 2, weights=[p, 1 - p], pin_zero=True, **(defaults | options))

    @classmethod
    def posterior(
        cls,
        model: Model,
        num_components: int = POSTERIOR_COMPONENTS,
        *,
        init_loc_fn: InitLoc | None = None,
        init_scale: float = INIT_SCALE,
        create_plates: Callable[..., object] | None = None,
    ) -> Self:
        """A real posterior: the exact joint mixture over every latent, in whitened coordinates.

        ``fit(model, guide, data)`` finds the coordinates and the means, and stops by itself.
        Stock ``SVI`` trains both. If it comes first, its first call spends a few seconds on a
        start. Discrete latents that are marked for enumeration are summed out.

        :param num_components: K. A mode's mass comes in steps of 1/K.
        :param init_loc_fn: with ``init_scale``, where the search for the posterior starts.
        """
        guide = cls(
            lambda: None,
            num_components,
            init_loc_fn=init_loc_fn,
            init_scale=init_scale,
            create_plates=create_plates,
        )
        set_model(guide, model)
        guide.state.is_automatic = False
        guide.state.become(guide, True, num_components)
        guide._set_up_early()
        return guide

    def _set_up_early(self) -> None:
        """Find a lifted model's latents now, unless a user's forward or hooks need data."""
        model = self.model
        if not callable(model) or (
            isinstance(model, nn.Module) and type(model).__module__.startswith("torch")
        ):
            raise TypeError("The guide needs a Pyro model. Make one from a network with lift().")
        if isinstance(model, LiftedModel) and not has_own_sites(model.net):
            needs_data = (TypeError, AttributeError) if is_customised(model, LiftedModel) else ()
            with suppress(*needs_data):
                set_up_guide(self, (None,), {})

    def forward(self, *args: Data, **kwargs: Data) -> dict[str, Tensor]:
        """Draw every latent from q(θ) = Σ_k p_k N(M_k, σ²). Takes the model's arguments."""
        components = prepare(self, args, _without_rows(self.model, kwargs))
        with self._plates_of_the_model(args, kwargs):
            plates = create_plates(self, *args, **_without_rows(self.create_plates, kwargs))

        # k ~ p, for each slot: a group of weights that the coupling ties together. Uniform(0, 1)
        # has log density 0, so the choice adds nothing to the ELBO.
        zero = components.slot_zeros()
        choice = dist.Uniform(zero, zero + 1, validate_args=False).to_event(1)
        uniform = pyro.sample(self.component_site, choice, infer={"is_auxiliary": True})
        k = components.mixture.pick(uniform.float())

        # θ = M_k + σε, by Components.draw.
        draw = draw_components(components, k, name=f"{self.component_site}_draw")

        # log q(θ): the drawn component's density, or the whole mixture's.
        scored = poutine.get_mask() is not False
        if scored and draw.noise:
            log_q = draw.log_density(exact=components.density == "mixture")
            path_term = draw.path_term and draw.path_term(subsample_weights(components, plates))
            sample_density(f"_{self.state.prefix}_latent", log_q, path_term)
        sites, ownership = components.sites, record_of(self).ownership
        return {
            name: sample_site(site, draw, plates, scored, ownership) for name, site in sites.items()
        }

    def _plates_of_the_model(
        self, args: Arguments, kwargs: Keywords
    ) -> AbstractContextManager[object]:
        """Where the model chooses a plate's rows, the guide's plate takes the same."""
        if not self.state.given_plates or self.create_plates is not None:
            return nullcontext()
        return SameRows(given_subsamples(self.model, args, _without_rows(self.model, kwargs)))

    @property
    def num_components(self) -> int:
        """K, the number of components."""
        return self.state.components.mixture.num_components

    @property
    def weights(self) -> Tensor:
        """The components' probabilities."""
        return self.state.components.mixture.weights.clone()

    @weights.setter
    def weights(self, weights: Weights) -> None:
        components = self.state.components
        self.state.is_automatic &= bool(components.keys)
        components.mixture = Mixture(self.num_components, weights, components.mixture.sigma)

    @property
    def sigma(self) -> float:
        """The largest σ of any site: by default that of the input gains."""
        return max(self.sigmas.values(), default=self.state.components.mixture.sigma)

    @property
    def sigmas(self) -> dict[str, float]:
        """Each site's σ, with which every draw is made."""
        return self.state.components.site_sigmas()

    @property
    def coupling(self) -> Coupling:
        """Which weights share a draw of the component, as given or as chosen by default."""
        return self.state.components.coupling

    @property
    def per_example(self) -> bool:
        """Whether each row of a training batch gets its own component."""
        return bool(self.state.components.per_example)

    @property
    def component_site(self) -> str:
        """The name of the auxiliary site of uniforms that choose the components."""
        return f"_{self.state.prefix}_component"

    def components(self, *, constrained: bool = False) -> dict[str, Tensor]:
        """The patch's means, as ``{site: [K, ...]}``; in the sites' own space if ``constrained``.

        They are the live parameters, unless they are constrained, gains, or a posterior's.
        A site that the components share is the same K times, as a view.
        """
        components = self._ready((), {}, supports=constrained)
        centres, sites = components.centres(), components.sites if constrained else {}
        count, by_site = self.num_components, {}
        for name, means in centres.items():
            if name in components.shared:
                by_site[name] = means.detach().expand(count, *means.shape[1:])
            elif name in components.patch:
                by_site[name] = (
                    means if means.is_leaf or components.mixing is None else means.detach()
                )
        return {k: sites[k].constrain(v) for k, v in by_site.items()} if sites else by_site

    @torch.no_grad()
    def median(self, *args: Data, **kwargs: Data) -> dict[str, Tensor]:
        """Each latent at the median of its unconstrained scalars, which lies in its support."""
        marginals = self._ready(args, kwargs).marginals()
        return {name: marginal.median() for name, marginal in marginals.items()}

    @torch.no_grad()
    def quantiles(
        self, quantiles: Sequence[float], *args: Data, **kwargs: Data
    ) -> dict[str, Tensor]:
        """Those ``quantiles`` of the mixture, stacked on a first dimension, for each latent."""
        levels = [float(level) for level in quantiles]
        if not all(0 <= level <= 1 for level in levels):
            raise ValueError(f"Quantiles must lie between 0 and 1, not {levels}.")
        return {name: m.quantiles(levels) for name, m in self._spreads(args, kwargs).items()}

    @torch.no_grad()
    def mean(self, *args: Data, **kwargs: Data) -> dict[str, Tensor]:
        """The mean of each latent, in its own (constrained) space."""
        return {name: m.moments()[0] for name, m in self._ready(args, kwargs).marginals().items()}

    @torch.no_grad()
    def variance(self, *args: Data, **kwargs: Data) -> dict[str, Tensor]:
        """The variance of each latent, in its own (constrained) space."""
        return {name: m.moments()[1] for name, m in self._spreads(args, kwargs).items()}

    def summary(self) -> str:
        """The sites patched, the parameter overhead, λ and the number of distinct networks."""
        if not self.state.components.sites:
            raise RuntimeError(_NOT_SET_UP)
        return summarise_guide(self.state.components, self.model)

    def __repr__(self) -> str:
        if self.state.components.sites:
            return self.summary()
        return f"EnsemblePatchGuide: K = {self.num_components}, not called yet"

    def _repr_html_(self) -> str | None:
        return as_table(self.state.components, self.model) if self.state.components.sites else None

    def _spreads(self, args: Arguments, kwargs: Keywords) -> Mapping[str, Marginal | Simulated]:
        components = self._ready(args, kwargs)
        if caveat := self.state.caveat():
            warnings.warn(caveat, stacklevel=4)
        return components.marginals()

    def _ready(self, args: Arguments, kwargs: Keywords, *, supports: bool = True) -> Components:
        """The components, set up if need be. Loaded means serve, unless ``supports`` are needed."""
        state, components = self.state, self.state.components
        is_described = components.sites and not state.lacks_sites
        if not (is_described or (components.keys and (state.real_supports or not supports))):
            if not accepts(self.model, *args, **kwargs):
                raise RuntimeError(_NOT_SET_UP)
            set_up_guide(self, args, kwargs, only_reads=True)
            if state.lacks_sites:
                raise RuntimeError(_NOT_SET_UP)
        with poutine.block():
            declare_guide(self)
        return state.components

    def __getstate__(self) -> dict[str, object]:
        try:
            pickle.dumps(None if isinstance(self.model, nn.Module) else self.model)
        except (pickle.PicklingError, AttributeError, TypeError):
            return guide_state(self, with_model=False)  # A guide that is set up draws without it.
        return guide_state(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.state.prefix = unique_name(KIND)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(guide_state(self), memo))
        return twin


def _add_state(guide: EnsemblePatchGuide, state: dict[str, Tensor], prefix: str, _: object) -> None:
    state.update({prefix + key: value for key, value in guide.state.extras(guide).items()})
    for key in guide.state.components.local_parameters():  # The extras have taken it up.
        del state[prefix + key]


def _take_state(
    guide: EnsemblePatchGuide, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    entries = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    for key in guide.state.load(guide, entries):
        del state[prefix + key]
    held = {
        **guide.state.components.local_parameters(),
        **buffer_table(guide),
    }  # Older states lack some.
    state.update(
        {prefix + key: tensor for key, tensor in held.items() if prefix + key not in state}
    )


def _without_rows(function: Model | None, kwargs: Keywords) -> Keywords:
    """``kwargs`` without the ``rows`` that ``SVI`` passes on for a randomised model."""
    if "rows" in kwargs and function is not None:
        try:
            signature_of(without_handlers(function)).bind_partial(rows=None)
        except TypeError:
            return {key: value for key, value in kwargs.items() if key != "rows"}
    return kwargs


_NOT_SET_UP = (
    "The guide has not seen its model run yet, so it does not know the latents. "
    "Train it, or call it once with the model's arguments and observations."
)
