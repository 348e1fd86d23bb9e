"""The Pyro statements that the guide makes: one for the draw, and one for each site."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message, effectful
from torch import Tensor
from torch.distributions import Distribution, register_kl

from .._program.site import Site, flatten
from ..network.lifted import DRAW_KEY, OWNERSHIP_KEY
from ..network.ownership import Ownership
from .components import Components, Noise
from .draw import Draw


@effectful(type="draw_components")
def draw_components(components: Components, index: Tensor) -> Draw:
    return components.draw(index)


@dataclass(eq=False)
class GivenComponents(Messenger):
    """Make the guide that owns ``components`` draw those of ``index``, or else its own choice."""

    components: Components
    noise: Noise
    index: Tensor | None = None
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    given: Mapping[str, Tensor] | None = None

    def _pyro_draw_components(self, msg: Message) -> None:
        if msg["args"][0] is self.components:
            index = msg["args"][1] if self.index is None else self.index
            draw = self.components.draw(index, noise=self.noise, given=self.given)
            msg["value"] = replace(draw, statistics=self.statistics)


@dataclass(eq=False)
class SameRows(Messenger):
    """Give the plates that are made inside it these ``rows``."""

    rows: Mapping[str, Tensor]

    def _pyro_sample(self, msg: Message) -> None:
        msg["value"] = self.rows.get(msg["name"], msg["value"])


def sample_density(name: str, log_q: Tensor, path_term: Tensor | None) -> None:
    """An auxiliary site that holds the unconstrained latents' density, as in Pyro's autoguides."""
    point = DeltaWithDensity(torch.zeros_like(log_q), log_q, validate_args=False)
    point.path_term = None if path_term is None else path_term.view(log_q.shape)
    pyro.sample(name, point, infer={"is_auxiliary": True})


def subsample_weights(components: Components, plates: Mapping[str, pyro.plate]) -> Tensor | float:
    """How often each scalar counts in this step [D]: not at all outside the plates' subsamples."""
    if all(plate.subsample_size == plate.size for plate in plates.values()):
        return 1.0
    by_site = {}
    for name in components.keys:
        site = components.sites[name]
        by_site[name] = components.like.new_ones(site.shape)
        for plate_name, dim in site.plates.items():
            plate = plates[plate_name]
            rows = plate.indices.to(components.like.device)
            counts = components.like.new_zeros(plate.size).index_add(
                0, rows, components.like.new_ones(len(rows))
            )
            trailing = [1] * (site.free_event_dim - dim - 1)
            by_site[name] = by_site[name] * counts.view(-1, *trailing) * plate.size / len(rows)
    return flatten(by_site, 1)[0]


def sample_site(
    site: Site, draw: Draw, plates: Mapping[str, pyro.plate], scored: bool, ownership: Ownership
) -> Tensor:
    """The ``sample`` statement for one site: its value, and if ``scored`` its Jacobian."""
    with ExitStack() as stack:
        free = draw.values[site.name]
        for plate in site.plates:
            stack.enter_context(plates[plate])
        if site.plates:
            free = pyro.subsample(free, event_dim=site.free_event_dim)
        value = site.constrain(free)
        log_q = -site.log_jacobian(free, value) if scored and site.name in draw.noise else 0.0
        point = DeltaWithDensity(value, log_q, site.event_dim, validate_args=False)
        point.has_score = draw.path_term is not None
        return pyro.sample(site.name, point, infer={DRAW_KEY: draw, OWNERSHIP_KEY: ownership})


class DeltaWithDensity(dist.Delta):
    """A value that has been drawn already, with its log density.

    ``Normal(M, σ)`` would lose the gradient for small σ, since its two ±ε/σ terms cancel only
    after rounding. Here the density has no path to M at all.

    A posterior's density has a ``path_term``, with its gradient through the draw. The rest is the
    score, its gradient at a fixed value. The sites of such a draw say that it ``has_score``.
    """

    path_term: Tensor | None = None
    has_score = False

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "DeltaWithDensity":
        value, log_q = self.v.expand((*batch_shape, *self.event_shape)), self.log_density
        twin = DeltaWithDensity(
            value, log_q.expand(batch_shape), self.event_dim, validate_args=False
        )
        twin.path_term, twin.has_score = self.path_term, self.has_score
        return twin

    def score_parts(self, x: Tensor, *args: object, **kwargs: object) -> ScoreParts:
        """``Trace_ELBO`` differentiates the last part. Other objectives use ``log_prob``."""
        log_q = self.log_prob(x)
        quiet = log_q if self.path_term is None else log_q.detach() + self.path_term
        return ScoreParts(log_q, 0, quiet)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return super().rsample(torch.Size(sample_shape)) if sample_shape else self.v

    def log_prob(self, x: Tensor) -> Tensor:
        if x is self.v:
            return self.log_density.expand(self.batch_shape)
        if self.path_term is not None:
            return super().log_prob(x) - self.path_term
        if self.has_score:
            return super().log_prob(x).detach()
        if self.v.requires_grad and not x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "With a fixed σ, EnsemblePatchGuide learns through its draws, and not through its "
                "density at given values, as ReweightedWakeSleep needs. Use Trace_ELBO."
            )
        return super().log_prob(x)


@register_kl(DeltaWithDensity, Distribution)
@register_kl(DeltaWithDensity, dist.Distribution)
def _divergence(q: DeltaWithDensity, p: Distribution) -> Tensor:
    """The KL term for ``TraceMeanField_ELBO``. Pyro's rule for ``Delta`` drops the density."""
    return q.log_density - p.log_prob(q.v)
