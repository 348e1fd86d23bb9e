"""``Components``: the means, and everything that says how to draw from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._data import check_option
from .._foreign import Table, is_traced
from .coupling import Coupling, Slots, assign_slots
from .draw import Draw
from .mixture import Mixture, select
from .site import Marginal, Simulated, Site, factor_site

Density = Literal["component", "mixture"]


def escape(name: str) -> str:
    """A site's name as a key of the ``state_dict``, whatever attribute it might collide with."""
    return "[" + name.replace("%", "%25").replace(":", "%3A").replace(".", ":") + "]"


def unescape(key: str) -> str:
    return key[1:-1].replace(":", ".").replace("%3A", ":").replace("%25", "%")


class Resampled(NamedTuple):
    """The seed of the rows' weights and the anchors, and whether rows were weighted."""

    seed: int
    bootstrap: bool


class Spread(NamedTuple):
    """A spread that is left to the data: its level now and at first, and the rows held out."""

    level: float
    start: float
    rows: str = ""


@dataclass(eq=False)
class Components:
    """The learned means are entries of ``table``, the owning module's own parameters.

    So whatever torch does to that module's parameters, it does to these. ``sites`` is empty
    until the model has run, while ``keys`` and ``patch`` may have been loaded before. ``shared``
    are output matrices that the patch leaves out for their size.
    """

    table: Table
    mixture: Mixture
    coupling: Coupling
    density: Density
    pin_zero: bool
    per_example: bool | None
    resampled: Resampled | None = None
    spread: Spread | None = None
    shared: list[str] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    patch: list[str] = field(default_factory=list)
    sites: dict[str, Site] = field(default_factory=dict)
    slots: dict[str, Slots] = field(default_factory=dict)
    num_slots: int = 0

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
        for name in self.patch if self.pin_zero else ():
            means[name] = torch.cat([torch.zeros_like(means[name][:1]), means[name]])
        return means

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
            own = self.table.get(key, value)
            if own is not value and own.shape == value.shape:
                own.detach().copy_(value)
            else:
                with torch.inference_mode(False):
                    self.table[key] = nn.Parameter(value.detach().to(own, copy=True))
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

    def carriers(self) -> list[str]:
        """The sites that hold the spread: the factors, or else the gains, or else the patch."""
        for roles in (("factor",), ("gain", "input")):
            own = [name for name in self.patch if self.sites[name].role in roles]
            if own:
                return [name for name in own if not name.endswith("._right")]
        return self.patch

    def rescale(self, factor: float, names: Sequence[str]) -> None:
        """Move the components ``factor`` times as far from their mean."""
        learned = self.learned()
        for means in (learned[name].detach() for name in names):
            means.lerp_(self.mixture.moments(means)[0], 1 - factor)

    def pick(self) -> Tensor:
        """A component for each slot."""
        uniform = torch.rand(self.num_slots, dtype=torch.float32, device=self.like.device)
        return self.mixture.pick(uniform)

    def draw_among(self, each: Mapping[str, Sequence[Tensor]], index: Tensor) -> Draw:
        """θ = M_k, where ``each`` holds every site's means apart, and no site has two slots."""
        numbers, slots = index.tolist(), self.slots
        values = {
            name: own[numbers[slots[name].start] if name in slots else 0]
            for name, own in each.items()
        }
        patch = {name: self.table[self.keys[name]] for name in self.patch}
        return Draw(index, values, values, {}, patch, self.mixture, slots, bool(self.per_example))

    def draw(
        self, index: Tensor, *, noisy: bool = True, generator: torch.Generator | None = None
    ) -> Draw:
        """θ = M_k + σε, for the components ``index`` [*particles, slots]. It changes nothing."""
        means, sigma, single = self.means(), self.mixture.sigma, index.dim() == 1
        # Plain integers index fastest, where reading them neither waits nor freezes a graph.
        plain = single and self.coupling in ("joint", "layer") and index.is_cpu and not is_traced()
        numbers = index.tolist() if plain else None
        centres, noise = {}, {}
        for name, table in means.items():
            site, slots = self.sites[name], self.slots.get(name)
            if slots is None:
                particles = index.shape[: max(index.dim() - 1 - site.batch_dim, 0)]
                centres[name] = table.squeeze(0).expand(particles + site.shape)
            elif numbers is None:
                centres[name] = select(table, slots.read(index, site.batch_dim))
            else:
                centres[name] = table[numbers[slots.start]]
        values = centres
        if noisy and sigma:
            source = {} if generator is None else {"generator": generator}
            noise = {name: torch.randn_like(each, **source) for name, each in centres.items()}  # type: ignore[call-overload]
            values = {name: each.add(noise[name], alpha=sigma) for name, each in centres.items()}
        by_row = bool(self.per_example) and single and torch.is_grad_enabled()
        patch = {name: means[name] for name in self.patch}
        return Draw(index, values, centres, noise, patch, self.mixture, self.slots, by_row)

    def marginals(self) -> Mapping[str, Marginal | Simulated]:
        """Without ``sites``, they are those of the unconstrained space."""
        single = Mixture(1, None, self.mixture.sigma)
        return {
            name: Marginal(
                self.mixture if name in self.patch else single,
                means,
                self.sites.get(name, Site(name, means.shape[1:])),
                self.slots.get(name),
            )
            for name, means in self.means().items()
        }
