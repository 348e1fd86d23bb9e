"""``Components``: the means, and everything that says how to draw from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.foreign import Table, is_traced
from .._core.tensors import Keywords, check_option
from .._program.program import Program
from .._program.site import Site
from .draw import Draw, MixedGains
from .marginals import Marginal, Simulated
from .mixture import NEGLIGIBLE_SIGMA, Coupling, Mixture, Slots, assign_slots, select

Density = Literal["component", "mixture"]
Noise = Literal["all", "real", "none"]
"""Which sites a draw adds σε to. ``"real"`` leaves out those whose σ is negligible."""
WIDEST_SIGMA = 0.4
"""The input gains' σ at a spread of 1."""
_COLLAPSED = 0.075
"""A quarter of the default starting spread, in units of the prior's scale."""
_GAIN_ENDINGS = {"in": ("._in_gain",), "out": ("._out_gain",), "": ("._in_gain", "._out_gain")}


def escape(name: str) -> str:
    """A site's name as a key of the ``state_dict``, whatever attribute it might collide with."""
    return "[" + name.replace("%", "%25").replace(":", "%3A").replace(".", ":") + "]"


def unescape(key: str) -> str:
    return key[1:-1].replace(":", ".").replace("%3A", ":").replace("%25", "%")


class Resampled(NamedTuple):
    """The seed of the rows' weights and the anchors, and whether rows were weighted."""

    seed: int
    bootstrap: bool


class Adaptive(NamedTuple):
    """Whether the spread scales the input gains' σ, and the gains' offsets."""

    sigma: bool = False
    offsets: bool = False


@dataclass(eq=False)
class Components:
    """The means of every site, and all that says how to draw from them.

    The learned means are entries of ``table``, the owning module's own parameters.

    So whatever torch does to that module's parameters, it does to these. ``sites`` is empty
    until the model has run, while ``keys`` and ``patch`` may have been loaded before. ``shared``
    are the sites of the usual patch that have one value for all components.

    A site's σ is its entry in ``sigmas``, or else the mixture's. The input gains' adaptive one is
    ``gain_sigma``: a tensor, so that a compiled step follows it. The gains' parameters are offsets
    [K, C], and their means are ``mixing @ offsets``: centred on zero, and scaled by the spread.
    ``gain_slots`` has the slot of each of their entries.
    """

    kind: ClassVar[str] = "EnsemblePatchGuide"
    """Its name in a file."""
    has_fixed_scale: ClassVar[bool] = True
    """Whether σ is all of its scale, so that the ELBO is loss + λΣ‖M_k‖²."""
    learns_covariance: ClassVar[bool] = False
    """Whether it fits a covariance to the density of all the latents, which limits their number."""
    predicted_draws: ClassVar[int | None] = None
    exported_draws: ClassVar[int | None] = None
    """How many draws ``predict`` and ``to_arviz`` make by default, if that is fixed."""

    table: Table
    mixture: Mixture
    coupling: Coupling
    density: Density
    pin_zero: bool
    per_example: bool | None
    resampled: Resampled | None = None
    adaptive: Adaptive = field(default_factory=Adaptive)
    sigmas: dict[str, float] = field(default_factory=dict)
    gain_sigma: Tensor | None = None
    mixing: Tensor | None = None
    shared: list[str] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    patch: list[str] = field(default_factory=list)
    sites: dict[str, Site] = field(default_factory=dict)
    slots: dict[str, Slots] = field(default_factory=dict)
    num_slots: int = 0
    gain_slots: Tensor | None = None

    def __post_init__(self) -> None:
        check_option("coupling", self.coupling, Coupling)
        check_option("density", self.density, Density)
        if self.density == "mixture" and self.mixture.sigma == 0:
            raise ValueError("density='mixture' needs a sigma above 0: points have no density.")
        if self.pin_zero and self.mixture.num_components < 2:
            raise ValueError("pin_zero needs num_components of at least 2: one is not learned.")

    def learned(self) -> dict[str, Tensor]:
        return {name: self.table[key] for name, key in self.keys.items()}

    def means(self) -> dict[str, Tensor]:
        """Each latent's components: [K, ...] in the patch, and [1, ...] outside it."""
        means = self.learned()
        if (gains := self._mixed_gains(means)) is not None:
            means |= gains.split(gains.mixed(gains.joined()))
        if self.pin_zero:
            for name in self.patch:
                means[name] = torch.cat([torch.zeros_like(means[name][:1]), means[name]])
        return means

    def _mixed_gains(self, learned: Mapping[str, Tensor]) -> MixedGains | None:
        if self.mixing is None:
            return None
        self.mixing = self.mixing.to(self.like)
        return MixedGains({name: learned[name] for name in self.gains()}, self.mixing)

    def gains(self, side: Literal["in", "out", ""] = "") -> list[str]:
        """The sites that scale a layer's inputs, its outputs, or either."""
        return [name for name in self.patch if f".{name}".endswith(_GAIN_ENDINGS[side])]

    def special_sigmas(self) -> dict[str, Tensor | float]:
        """The σ of each site that does not have the mixture's."""
        if self.gain_sigma is None:
            return dict(self.sigmas)
        return {**self.sigmas, **dict.fromkeys(self.gains("in"), self.gain_sigma)}

    def site_sigmas(self) -> dict[str, float]:
        special = self.special_sigmas()
        return {name: float(special.get(name, self.mixture.sigma)) for name in self.keys}

    def site_mixtures(self) -> dict[str, Mixture]:
        """Each site's own weights and σ."""
        patch, count, weights = set(self.patch), self.mixture.num_components, self.mixture.weights
        return {
            name: Mixture(count, weights, sigma) if name in patch else Mixture(1, None, sigma)
            for name, sigma in self.site_sigmas().items()
        }

    def noisy_sites(self, noise: Noise) -> dict[str, Tensor | float]:
        """The σ of each site that gets this kind of noise."""
        if noise == "none":
            return {}
        usual = self.mixture.sigma > (0 if noise == "all" else NEGLIGIBLE_SIGMA)
        return {
            **dict.fromkeys(self.keys if usual else (), self.mixture.sigma),
            **self.special_sigmas(),
        }

    def set_spread(self, spread: float) -> None:
        """Centre the gains, and scale whatever is adaptive: 0 is the mean network, 1 the widest."""
        if self.adaptive.sigma:
            sigma = max(spread * WIDEST_SIGMA, self.mixture.sigma)
            with torch.inference_mode(False):
                self.gain_sigma = torch.tensor(sigma, dtype=torch.float64, device="cpu")
        if self.gains() and not self.pin_zero:
            with torch.inference_mode(False):
                weights = self.mixture.weights
                centring = torch.eye(len(weights), device="cpu") - weights
                self.mixing = (centring * (spread if self.adaptive.offsets else 1)).to(self.like)

    def release_offsets(self) -> None:
        """Leave the size of the gains' offsets to training from now on, without moving a mean."""
        if self.adaptive.offsets:
            means = self.means()
            self.adopt(
                {name: site_means.detach() for name, site_means in means.items()}, self.patch
            )
            kept, self.adaptive = self.adaptive, Adaptive()
            self.set_spread(1.0)
            self.adaptive = kept._replace(offsets=False)

    @property
    def varies(self) -> bool:
        """Whether it is a mixture of fixed scale that is more than a point estimate."""
        return self.has_fixed_scale and (self.mixture.num_components > 1 or bool(self.gains()))

    def headline(self) -> str | None:
        """What a summary says in place of the mixture's settings, where those do not apply."""
        return None

    def check_trainable(self) -> None:
        """Raise if steps on the ELBO cannot fit them. They can fit these."""

    def check_model(self, model: nn.Module | None) -> None:
        """Raise if the draws rest on something that the model has lost. These rest on nothing."""

    def local_parameters(self) -> dict[str, Tensor]:
        """The parameters besides the means."""
        return {}

    def own_buffers(self) -> dict[str, Tensor]:
        """The buffers that go with the ``local_parameters`` as they are now."""
        return {}

    def extra_state(self) -> dict[str, Tensor]:
        """What a ``state_dict`` holds in place of the ``local_parameters``."""
        return {}

    def load_extra_state(self, state: Mapping[str, Tensor]) -> None:
        """Take from a ``state_dict`` the buffers whose shapes depend on the fit."""

    def caveat(self, prior_scales: Mapping[str, float]) -> str | None:
        """Why the spread is not to be read as a posterior's, or None.

        ``prior_scales`` has the latents of a hand-written model, and no lifted weights.
        """
        latents = [name for name in self.patch if name in prior_scales]
        is_kept_apart = self.noisy_sites("real") or self.resampled is not None or self.pin_zero
        if not latents or is_kept_apart or self.mixture.num_components == 1:
            return None
        means = self.learned()
        variances = {name: self.mixture.moments(means[name].detach())[1] for name in latents}
        spreads = [variances[name].sqrt().flatten() / prior_scales[name] for name in latents]
        if torch.cat(spreads).median() > _COLLAPSED:
            return None
        return (
            "The guide's components have collapsed onto one point, so this spread is not the "
            "posterior's. For a real posterior, fit EnsemblePatchGuide.posterior(model)."
        )

    def advance(self) -> None:
        """Take up what an optimiser has done to the ``local_parameters``."""

    @property
    def needs_start(self) -> bool:
        """Whether ``find_start`` has to see the model's density before the first step."""
        return False

    def find_start(self, program: Program | None, args: Arguments, kwargs: Keywords) -> None:
        raise NotImplementedError

    def centres(self) -> dict[str, Tensor]:
        """The means as unconstrained values of the latents."""
        return self.means()

    @property
    def like(self) -> Tensor:
        """A tensor with the means' device and type."""
        return self.table[next(iter(self.keys.values()))]

    def adopt(self, learned: Mapping[str, Tensor], patch: Sequence[str]) -> None:
        """Take these means, keeping any parameter whose shape still fits."""
        self.patch = list(patch)
        for name in self.keys.keys() - learned.keys():
            if name in self.sites and self.sites[name].role == "factor":
                del self.table[self.keys.pop(name)], self.sites[name]
        for name, value in learned.items():
            key = self.keys.setdefault(name, escape(name))
            parameter = self.table.get(key, value)
            if parameter is not value and parameter.shape == value.shape:
                parameter.detach().copy_(value)
            else:
                with torch.inference_mode(False):
                    self.table[key] = nn.Parameter(value.detach().to(parameter, copy=True))
        if self.sites:
            new = {
                k: factor_site(k, v.shape[1:]) for k, v in learned.items() if k not in self.sites
            }
            self.describe(self.sites | new)

    def describe(self, sites: dict[str, Site]) -> None:
        shapes = {name: sites[name].shape for name in self.patch}
        layers = {name: sites[name].layer for name in self.patch}
        self.slots, self.num_slots = assign_slots(self.coupling, shapes, layers)
        self.sites = sites
        with torch.inference_mode(False):
            numbers = torch.arange(self.num_slots, device="cpu")
            entries = [self.slots[k].read(numbers).expand(shapes[k]) for k in self.gains()]
            self.gain_slots = torch.cat([t.flatten() for t in entries]) if entries else None

    def slot_zeros(self) -> Tensor:
        """A zero for each slot, in the means' type or at least in single precision."""
        dtype = torch.promote_types(self.like.dtype, torch.float32)
        return self.like.new_zeros(self.num_slots, dtype=dtype)

    def pick(self) -> Tensor:
        """A component for each slot."""
        return self.mixture.pick(torch.rand_like(self.slot_zeros()).float())

    def draw(
        self,
        index: Tensor,
        *,
        noise: Noise = "all",
        given: Mapping[str, Tensor] | None = None,
        stacked: bool = False,
    ) -> Draw:
        """θ = M_k + σε, for the components ``index`` [*particles, slots]. It changes nothing.

        ε is drawn afresh, but at the sites for which it is ``given``. Particles lie left of all
        plates, as in Pyro, unless they are ``stacked`` on each site's first dimension.
        """
        sigmas, single, means = self.noisy_sites(noise), index.dim() == 1, self.learned()
        one_sigma = not self.sigmas and (self.gain_sigma is None or not self.gains("out"))
        gains = self._mixed_gains(means) if single and one_sigma and not given else None
        means = self.means() if gains is None else means
        centres, normals, values = dict(means), dict(given or {}), dict(means)
        if gains is not None and self.gain_slots is not None:  # A deep network has hundreds.
            first, self.gain_slots = next(iter(gains.offsets)), self.gain_slots.to(index.device)
            gains = MixedGains(gains.offsets, gains.mixing, sigmas.get(first, 0.0))
            joined = gains.centre(index.index_select(0, self.gain_slots))
            centres |= gains.split(joined)
            if first in sigmas:
                normals |= gains.split(normal := torch.randn_like(joined))
                joined = joined + normal * gains.sigma
            values |= gains.split(joined)
        # Plain integers index fastest, where reading them neither waits nor freezes a graph.
        plain = single and self.coupling in ("joint", "layer") and index.is_cpu and not is_traced()
        numbers = index.tolist() if plain else None
        for name, table in means.items():
            if gains is not None and name in gains.offsets:
                continue
            site, slots = self.sites[name], self.slots.get(name)
            plates = 0 if stacked else site.batch_dim
            if slots is None:
                particles = index.shape[: max(index.dim() - 1 - plates, 0)]
                centre = table.squeeze(0)
                centre = centre.expand(particles + site.shape) if particles else centre
            elif numbers is None:
                centre = select(table, slots.read(index, plates))
            else:
                centre = table[numbers[slots.start]]
            if name in sigmas and name not in normals:
                normals[name] = torch.randn_like(centre)
            centres[name] = centre
            values[name] = centre + normals[name] * sigmas[name] if name in sigmas else centre
        by_row = bool(self.per_example) and single and torch.is_grad_enabled()
        parts = centres, {k: normals[k] for k in sigmas}, sigmas, {k: means[k] for k in self.patch}
        return Draw(index, values, *parts, self.mixture, self.slots, by_row, gains)

    def marginals(self) -> Mapping[str, Marginal | Simulated]:
        """Each site's marginal: in unconstrained space, until the ``sites`` are known."""
        mixtures = self.site_mixtures()
        return {
            name: Marginal(
                mixtures[name],
                means,
                self.sites.get(name, Site(name, means.shape[1:])),
                self.slots.get(name),
            )
            for name, means in self.means().items()
        }


def factor_site(name: str, shape: Sequence[int]) -> Site:
    """A factor of a network's layer. Those of one layer share a draw, apart from its weights'."""
    return Site(
        name, tuple(shape), 0, len(shape), layer=f"{name.rpartition('.')[0]}._", role="factor"
    )
