"""The bootstrap and anchors: each component's own weights on the rows, and prior centre."""

import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass, field

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform

from .._core.processes import Shard, all_gather, seeded, shared_seed
from .._core.targets import unwrap
from .._core.tensors import Data, lengths_in
from .._program.arguments import Model
from .._program.traces import is_data
from ..guide.components import Components, Resampled
from ..guide.draw import Draw, RowDraws
from ..guide.guide import EnsemblePatchGuide
from ..guide.mixture import select
from ..network.lifted import DRAW_KEY, POINT_PRIOR, ROWS_KEY
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .bootstrap import row_weights
from .policy import learns_its_scale

_CENTRE_DRAWS = 401
ANCHOR_KEY = "empatch_anchor"
"""Marks a factor that belongs to the prior."""
_AGGREGATED = (dist.Binomial, dist.BetaBinomial, dist.Multinomial, dist.DirichletMultinomial)


def resampling_for(
    fit: Fit, bootstrap: bool, anchor: bool, shard: Shard = Shard()
) -> "Resampling | None":
    if not (bootstrap or anchor):
        return None
    option, components = "bootstrap=True" if bootstrap else "anchor=True", fit.components
    if components is None:
        raise TypeError(f"{option} needs an EnsemblePatchGuide, not {type(fit.guide).__name__}.")
    if learns_its_scale(fit):
        raise ValueError(f"{option} is for the plain guide. A posterior guide has its own spread.")
    if components.coupling != "joint":
        raise ValueError(
            f"{option} gives each whole component its own objective, so it needs "
            f"coupling='joint'. This guide has coupling={components.coupling!r}."
        )
    seed = shared_seed() if components.resampled is None else components.resampled.seed
    return Resampling(components, bootstrap, anchor, all_gather(seed, shard)[0])


@dataclass(eq=False)
class Resampling:
    """The rows' weights and the anchors. ``commit`` keeps their seed in the guide."""

    components: Components
    bootstrap: bool
    anchor: bool
    first_seed: int
    _offsets: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        """The guide's seed, which may have been loaded since."""
        return (self.components.resampled or (self.first_seed,))[0]

    def commit(self, *, resumed: bool = False) -> None:
        seed = self.seed if resumed else self.first_seed
        self.components.resampled = Resampled(seed, self.bootstrap)
        self.components.release_offsets()  # Each component's own objective says where it lies.

    def weights(self, draw: Draw, by_row: RowDraws | None, rows: Tensor) -> Tensor:
        component = draw.index[..., 0] if by_row is None else by_row.joint_index()
        return row_weights(self.seed, draw.mixture.num_components, component, rows)

    def offset(self, draw: Draw, name: str, prior: Distribution) -> Tensor:
        """From the prior's centre to the drawn component's anchor, in unconstrained space."""
        site, site_means = self.components.sites[name], draw.means(name)
        if site.subsampled:
            raise ValueError(f"anchor=True cannot anchor {name!r}, which is subsampled.")
        key = (name, self.seed, site_means.dtype, site_means.device)
        offsets = self._offsets.get(key)
        if offsets is None:
            with seeded(self.seed + zlib.crc32(name.encode())):
                offsets = _draw_offsets(prior, site.transform, len(site_means))
            if offsets.shape[1:] != site.shape:
                raise ValueError(
                    f"anchor=True cannot use vectorised particles, since the prior of {name!r} "
                    "depends on other latents. Pass vectorize_particles=False."
                )
            # A prior that depends on other latents is anchored afresh, with the same noise.
            if torch.is_grad_enabled() and not offsets.requires_grad:
                self._offsets[key] = offsets
        return select(offsets, draw.slots[name].read(draw.index, site.batch_dim))


def _draw_offsets(prior: Distribution, transform: Transform | None, count: int) -> Tensor:
    def draw(size: int) -> Tensor:
        values = prior.rsample((size,)) if prior.has_rsample else prior.sample((size,))
        return values if transform is None else transform.inv(values)

    anchors = draw(count)
    with suppress(NotImplementedError):
        if transform is None and prior.mean.isfinite().all():
            return anchors - prior.mean
    return anchors - draw(_CENTRE_DRAWS).median(0).values


def randomise(
    model: Model, guide: EnsemblePatchGuide, *, bootstrap: bool = False, anchor: bool = False
) -> Model:
    """The model to give ``SVI`` instead, for ``fit``'s ``bootstrap`` and ``anchor``.

    With minibatches, tell it their row numbers: ``svi.step(x[rows], y[rows], rows=rows)``. That
    is not needed for the whole data in a fixed order, or if a plate does the subsampling.
    Predict with the original model.
    """
    resampling = resampling_for(resolve(model, guide), bootstrap, anchor)
    if resampling is None:
        raise ValueError("Pass bootstrap=True, anchor=True or both.")
    resampling.commit()

    def randomised(*args: object, rows: Data = None, **kwargs: object) -> object:
        with Randomiser(resampling, rows, (args, kwargs)):
            return model(*args, **kwargs)

    return randomised


class Randomiser(Messenger):
    """One run of a model. It learns the guide's draw from the latents, as they are replayed."""

    def __init__(self, resampling: Resampling, rows: Data, arguments: object) -> None:
        self.resampling, self.rows = resampling, None if rows is None else torch.as_tensor(rows)
        self.lengths = lengths_in(arguments)
        self.draw: Draw | None = None
        self.priors: dict[str, dist.TorchDistribution] = {}
        self.subsamples: dict[str, Tensor] = {}
        self.explicit: set[str] = set()

    def _pyro_sample(self, msg: Message) -> None:
        self.priors[msg["name"]] = msg["fn"]  # Before any plate of particles expands it.
        if site_is_subsample(msg) and msg["value"] is not None:
            self.explicit.add(msg["name"])
        elif self.draw is not None and self.resampling.bootstrap and self._holds_rows(msg):
            by_row = (
                row_draws
                for row_draws in msg["infer"].get(ROWS_KEY, {}).values()
                if row_draws.draw is self.draw
            )
            weights = self.resampling.weights(self.draw, next(by_row, None), self._rows_of(msg))
            msg["scale"] = msg["scale"] * weights

    def _pyro_post_sample(self, msg: Message) -> None:
        name, draw = msg["name"], msg["infer"].get(DRAW_KEY)
        if site_is_subsample(msg):
            self.subsamples[name] = msg["value"]
        elif draw is not None and draw.slots is self.resampling.components.slots:
            self.draw = draw
            if self.resampling.anchor and name in draw.slots:
                self._anchor(draw, name, msg["value"])

    def _holds_rows(self, msg: Message) -> bool:
        """Whether a site is to be reweighted. It warns where rows are not the unit of the data."""
        name, fn, problem = msg["name"], unwrap(msg["fn"]), None
        by_row = any(
            f.size in self.lengths or f.full_size in self.lengths for f in msg["cond_indep_stack"]
        )
        factor = (
            isinstance(fn, dist.Unit) and ANCHOR_KEY not in msg["infer"] and name != POINT_PRIOR
        )
        if factor and not by_row:
            problem = f"the factor {name!r} is in no plate over the rows, and is not reweighted"
        elif (
            is_data(msg)
            and isinstance(fn, _AGGREGATED)
            and torch.as_tensor(fn.total_count).max() > 1
        ):
            problem = f"each row of {name!r} is an aggregated count of many trials"
        if problem is not None:
            warnings.warn(
                "bootstrap=True estimates how the fit would vary over resampled rows, but "
                f"{problem}. Its spread is then not the posterior's: "
                "use EnsemblePatchGuide.posterior.",
                stacklevel=2,
            )
        return is_data(msg) or (factor and by_row)

    def _anchor(self, draw: Draw, name: str, value: Tensor) -> None:
        """Replace the site's prior by one that is moved in unconstrained space."""
        site, prior = self.resampling.components.sites[name], self.priors[name]
        free = draw.values[name]
        moved = free - self.resampling.offset(draw, name, prior)
        anchored = site.constrain(moved)
        change = prior.log_prob(anchored) + site.log_jacobian(moved, anchored)
        factor = dist.Unit(change - prior.log_prob(value) - site.log_jacobian(free, value))
        pyro.sample(
            f"{name}_anchor",
            factor,
            obs=factor.sample(),
            infer={"is_auxiliary": True, ANCHOR_KEY: True},
        )

    def _rows_of(self, msg: Message) -> Tensor:
        """The row numbers, along the batch dimension that holds the rows."""
        fn, value = msg["fn"], msg["value"]
        shape = torch.broadcast_shapes(fn.batch_shape, value.shape[: value.dim() - fn.event_dim])
        frames = sorted((f for f in msg["cond_indep_stack"] if f.vectorized), key=lambda f: f.dim)
        frame = next((f for f in frames if self.rows is None or f.size == len(self.rows)), None)
        dim = -len(shape) if frame is None else frame.dim
        if not shape or (self.rows is not None and shape[dim] != len(self.rows)):
            raise ValueError(
                f"bootstrap=True cannot find the rows of the site {msg['name']!r}. Observe them "
                "in a vectorised pyro.plate, and not through to_event."
            )
        rows = self.rows
        if rows is None and frame is not None and self._picks_rows(frame):
            rows = self.subsamples[frame.name]
        if rows is None:
            if torch.as_tensor(msg["scale"]).ne(1).any():
                raise ValueError(
                    f"The site {msg['name']!r} observes a minibatch, and bootstrap=True has to "
                    "know which rows it holds. Pass their numbers: svi.step(..., rows=rows)."
                )
            rows = torch.arange(shape[dim])
        return rows.view((-1,) + (1,) * (-dim - 1))

    def _picks_rows(self, frame: CondIndepStackFrame) -> bool:
        """Whether the plate's indices are the rows, and not just a way to scale a batch."""
        subsampled = frame.full_size not in (None, frame.size)
        return subsampled and (frame.name in self.explicit or frame.size not in self.lengths)
