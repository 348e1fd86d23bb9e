"""What each component is given of its own: weights on the rows, and a centre for its prior."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from .._data import Shard, from_each_process, seeded, shared_seed
from .._family import Components, Draw, Resampled, RowDraws, row_weights, select
from .._fits import Fit

_CENTRE_DRAWS = 401


def resampling_for(
    fit: Fit, bootstrap: bool, anchor: bool, shard: Shard = Shard()
) -> "Resampling | None":
    if not (bootstrap or anchor):
        return None
    option, components = "bootstrap=True" if bootstrap else "anchor=True", fit.components
    if components is None:
        raise TypeError(f"{option} needs an EnsemblePatchGuide, not {type(fit.guide).__name__}.")
    if fit.posterior is not None:
        raise ValueError(f"{option} is for the plain guide. A posterior guide has its own spread.")
    if components.coupling != "joint":
        raise ValueError(
            f"{option} gives each whole component its own objective, so it needs "
            f"coupling='joint'. This guide has coupling={components.coupling!r}."
        )
    seed = shared_seed() if components.resampled is None else components.resampled.seed
    return Resampling(components, bootstrap, anchor, from_each_process(seed, shard)[0])


@dataclass(eq=False)
class Resampling:
    """``commit`` keeps the seed in the guide, so that it survives saving and further training."""

    components: Components
    bootstrap: bool
    anchor: bool
    first_seed: int
    _offsets: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        """The guide's, which may have been loaded since."""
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
        site, own = self.components.sites[name], draw.means[name]
        if site.subsampled:
            raise ValueError(f"anchor=True cannot anchor {name!r}, which is subsampled.")
        key = (name, self.seed, own.dtype, own.device)
        offsets = self._offsets.get(key)
        if offsets is None:
            with seeded(self.seed + zlib.crc32(name.encode())):
                offsets = _draw_offsets(prior, site.transform, len(own))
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
