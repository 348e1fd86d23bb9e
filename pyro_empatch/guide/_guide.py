"""``EnsemblePatchGuide``: q(θ) = Σ_k p_k N(M_k, σ²)."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from .._family.mixture import Mixture, select
from .._family.overlap import log_overlap
from ..network._calling import Model, signature_of
from ..network._lifted import LiftedModel
from ..network._param_store import declare
from ..network._per_example import ATTACHMENT, RowDraws
from ..network._selection import Sites
from ._base import DEFAULT_SIGMA, GuideState
from ._marginal import Marginal
from ._point import Drawn, log_jacobian
from ._summary import summarise


@dataclass
class Draw:
    """One draw in unconstrained space: ``values = centres + σ · noise``."""

    index: Tensor
    values: dict[str, Tensor] = field(default_factory=dict)
    centres: dict[str, Tensor] = field(default_factory=dict)
    noise: dict[str, Tensor] = field(default_factory=dict)
    rows: RowDraws | None = None


class EnsemblePatchGuide(GuideState):
    """A mixture with fixed weights and fixed scale over a patch of a model's latents.

    Only the means are learned. Each call draws components and never enumerates them, so with a
    ``N(0, s²)`` prior ``Trace_ELBO`` estimates ``loss + Σ_k p_k ‖M_k‖² / (2s²)`` plus a constant.

    :param sites: the latents that get the mixture, in the terms of ``lift``; every other latent
        gets one component. By default the lifted sites (the patch, where all are lifted), or
        every latent of a hand-written model.
    :param weights: the components' probabilities; equal by default.
    :param sigma: every component's scale, in unconstrained space. With 0 the components are
        points with no density or Jacobian, as in ``AutoDelta``.
    :param coupling: what shares a draw: ``"joint"``, ``"layer"``, ``"unit"`` or ``"element"``.
    :param init_loc_fn: called once for each component. By default a lifted network's own
        weights, or else the centre of the prior.
    :param init_spread: how far apart the components start, relative to each site's own size.
        By default 0.3. With normalisation layers in the patch it is at most 0.45, and less for a
        deep network, a frozen one, or plenty of data.
    :param per_example: in training, give each row of a batch its own component. By default,
        where a lifted network has BatchNorm.
    :param density: score the drawn ``"component"``, or the whole ``"mixture"``, which makes
        components within a few σ repel each other.
    :param pin_zero: hold the first component at zero, as ``dropout`` does.
    """

    _chosen: tuple[Tensor, bool] | None = None
    _drops_rows = False

    def __init__(
        self,
        model: Model,
        num_components: int = 5,
        *,
        sites: Sites | None = None,
        weights: Sequence[float] | Tensor | None = None,
        sigma: float = DEFAULT_SIGMA,
        coupling: str = "layer",
        init_loc_fn: Callable[[Any], Tensor] | None = None,
        init_spread: float | None = None,
        create_plates: Callable[..., Any] | None = None,
        per_example: bool | None = None,
        density: str = "component",
        pin_zero: bool = False,
    ) -> None:
        super().__init__(
            model,
            num_components,
            sites=sites,
            weights=weights,
            sigma=sigma,
            coupling=coupling,
            init_loc_fn=init_loc_fn,
            init_spread=init_spread,
            create_plates=create_plates,
            per_example=per_example,
            density=density,
            pin_zero=pin_zero,
        )

    @classmethod
    def map(cls, model: Model, **options: Any) -> Self:
        """MAP estimation: one point, as in ``AutoDelta``."""
        return cls(model, 1, **{"sigma": 0.0, "sites": "all", **options})

    @classmethod
    def dropout(cls, model: Model, p: float = 0.1, **options: Any) -> Self:
        """MC dropout: each unit of the patch is zero with probability ``p``, and else learned."""
        if not 0 <= p < 1:
            raise ValueError(f"The dropout rate p must be at least 0 and below 1, not {p!r}.")
        if isinstance(model, LiftedModel) and "sites" not in options:
            hidden = [name for name in model.site_names if model._weights[name].role != "output"]
            options["sites"] = hidden or None
        defaults = {"sigma": 0.0, "coupling": "unit", **options}
        return cls(model, 2, weights=[p, 1 - p], pin_zero=True, **defaults)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Draw every latent. Takes the model's arguments."""
        if self._drops_rows:  # SVI passes on the row numbers meant for a randomised model.
            kwargs.pop("rows", None)
        self._prepare(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)
        # Uniform(0, 1) has log density 0, so the choice of k adds nothing to the ELBO.
        uniform = pyro.sample(self.component_site, self._uniform(), infer={"is_auxiliary": True})
        index, noisy = self._chosen or (self._mixture.pick(uniform), True)
        draw = self._draw(index, by_row=torch.is_grad_enabled(), noisy=noisy)
        scored = self.sigma > 0 and poutine.get_mask() is not False
        if scored and self._density == "mixture":
            overlap = self._log_overlap(draw).view(uniform.shape[:-1])
            pyro.factor(f"{self.component_site}_overlap", overlap, has_rsample=True)

        result = {}
        for name, site in self._sites.items():
            with ExitStack() as stack:
                free, noise = draw.values[name], draw.noise.get(name)
                for plate in site.plates:
                    stack.enter_context(plates[plate])
                if site.plates:
                    free = pyro.subsample(free, event_dim=site.free_event_dim)
                value = site.constrain(free)
                log_q: Any = 0.0
                if scored and noise is not None:
                    log_q = self._mixture.log_density(noise, site.free_event_dim)
                    log_q = pyro.subsample(log_q, event_dim=0) if site.plates else log_q
                    if site.transform is not None:
                        log_q = log_q - log_jacobian(site.transform, free, value, site.event_dim)
                point = Drawn(value, log_q, site.event_dim, validate_args=False)
                result[name] = pyro.sample(name, point)
        return result

    @contextmanager
    def _choosing(self, index: Tensor, *, noisy: bool) -> Iterator[None]:
        """Make calls use the components ``index``, for callers that plan their own draws."""
        self._chosen = (index, noisy)
        try:
            yield
        finally:
            self._chosen = None

    def _uniform(self) -> Any:
        device = next(iter(self._locs.values())).device
        zero = torch.zeros(self._num_slots, dtype=torch.float32, device=device)
        return dist.Uniform(zero, zero + 1, validate_args=False).to_event(1)

    def _draw(self, index: Tensor, *, by_row: bool = False, noisy: bool = True) -> Draw:
        """θ = M_k + σε, for the components ``index`` [*particles, slots]."""
        draw, sigma = Draw(index), self.sigma if noisy else 0.0
        if by_row and self._per_example and index.dim() == 1:
            draw.rows = RowDraws(self._mixture, self._slots)
        # Plain integers index fastest, where reading them neither waits nor freezes a graph.
        eager = index.is_cpu and not (torch.jit.is_tracing() or torch.compiler.is_compiling())
        numbers = (
            index.tolist()
            if eager and index.dim() == 1 and self._coupling in ("joint", "layer")
            else None
        )
        for name, means in self._iterate_means():
            site, slots = self._sites[name], self._slots.get(name)
            if slots is not None and numbers is not None:
                centre = means[numbers[slots.start]]
            elif slots is not None:
                centre = select(means, slots.read(index, site.batch_dim))
            else:
                particles = index.shape[: max(index.dim() - 1 - site.batch_dim, 0)]
                centre = means.squeeze(0).expand(particles + site.shape)
            draw.values[name] = draw.centres[name] = centre
            if sigma:
                draw.noise[name] = torch.randn_like(centre)
                draw.values[name] = centre.add(draw.noise[name], alpha=sigma)
            if draw.rows is not None and slots is not None:
                draw.rows.means[name], draw.rows.noise[name] = means, draw.noise.get(name)
                setattr(draw.values[name], ATTACHMENT, draw.rows)
        if (
            by_row and self._statistics
        ):  # A training step: statistics measured for the old weights are out of date.
            self._statistics = {}
        self._latest[:] = index, draw.rows
        return draw

    def _log_overlap(self, draw: Draw) -> Tensor:
        if any(self._sites[name].subsampled for name in self._patch):
            raise ValueError(
                "density='mixture' cannot score a subsampled latent, since it needs all of it. "
                "Leave that latent out of sites, or do not subsample."
            )
        parts = (
            (self._slots[name], means, draw.centres[name], draw.noise[name])
            for name, means in self._iterate_means()
            if name in self._slots
        )
        return log_overlap(self._mixture, parts)

    @property
    def num_components(self) -> int:
        return self._mixture.num_components

    @property
    def weights(self) -> Tensor:
        """The components' probabilities."""
        return self._mixture.weights.clone()

    @property
    def sigma(self) -> float:
        return self._mixture.sigma

    @property
    def coupling(self) -> str:
        return self._coupling

    @property
    def per_example(self) -> bool:
        return bool(self._per_example)

    @property
    def component_site(self) -> str:
        """The name of the auxiliary site of uniforms that choose the components."""
        return f"_{self._prefix}_component"

    def components(self, *, constrained: bool = False) -> dict[str, Tensor]:
        """The patch's means, as ``{site: [K, ...]}``: the live parameters, unless constrained."""
        self._require_state((), {}, supports=constrained)
        means = {name: value for name, value in self._iterate_means() if name in self._patch}
        return (
            {name: self._constrain(name, m) for name, m in means.items()} if constrained else means
        )

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The median of each scalar of each latent."""
        return {name: q[0] for name, q in self.quantiles([0.5], *args, **kwargs).items()}

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Quantiles of the mixture, stacked on a first dimension, for each latent."""
        levels = [float(level) for level in quantiles]
        if not all(0 <= level <= 1 for level in levels):
            raise ValueError(f"Quantiles must lie between 0 and 1, not {levels}.")
        self._require_state(args, kwargs)
        return {name: marginal.quantiles(levels) for name, marginal in self._marginals().items()}

    @torch.no_grad()
    def mean(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The mean of each latent, in its own (constrained) space."""
        self._require_state(args, kwargs)
        return {name: marginal.moments()[0] for name, marginal in self._marginals().items()}

    @torch.no_grad()
    def variance(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The variance of each latent, in its own (constrained) space."""
        self._require_state(args, kwargs)
        return {name: marginal.moments()[1] for name, marginal in self._marginals().items()}

    def summary(self) -> str:
        """The sites patched, the parameter overhead, λ and the number of distinct networks."""
        if not self._sites:
            raise RuntimeError(_NOT_SET_UP)
        model = self.model
        lifted = isinstance(model, LiftedModel)
        points = sum(weight.value.numel() for weight in model._points) if lifted else 0
        return summarise(
            list(self._sites.values()),
            {name: len(self._locs[name]) for name in self._patch},
            self._mixture,
            self._coupling,
            self._num_slots,
            per_example=self.per_example,
            num_weights=points + sum(math.prod(site.shape) for site in self._sites.values()),
            prior_scale=model.prior_scale if lifted else None,
        )

    def __repr__(self) -> str:
        if self._sites:
            return self.summary()
        return f"EnsemblePatchGuide: K = {self.num_components}, not called yet"

    def _marginals(self) -> dict[str, Marginal]:
        single = Mixture(1, None, self.sigma)
        return {
            name: Marginal(
                self._mixture if name in self._patch else single,
                means,
                self._sites[name].transform if self._sites else None,
                self._slots.get(name),
            )
            for name, means in self._iterate_means()
        }

    def _constrain(self, name: str, free: Tensor) -> Tensor:
        return self._sites[name].constrain(free) if self._sites else free

    def _require_state(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, supports: bool = True
    ) -> None:
        """Make sure there are means, and if ``supports``, that their transforms are known."""
        known = self._sites or (self._locs and (self._real_supports or not supports))
        if not known:
            try:
                signature_of(self.model).bind(*args, **kwargs)
            except TypeError:
                raise RuntimeError(_NOT_SET_UP) from None
            self._setup_prototype(*args, **kwargs)
        self._follow_network()
        with poutine.block():
            declare(self._prefix, self._locs.items())


_NOT_SET_UP = (
    "The guide has not seen its model run yet, so it does not know the latents. "
    "Train it, or call it once with the model's arguments."
)
