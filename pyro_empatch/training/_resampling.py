"""What each component is given of its own: weights on the rows, and a centre for its prior."""

import zlib
from typing import Any

import torch
from torch import Tensor

from .._data.batches import Shard
from .._data.processes import shared_seed
from .._data.seeding import seeded
from .._family.mixture import select
from .._family.resampling import row_weights
from ..guide import EnsemblePatchGuide

_CENTRE_DRAWS = 401


class Resampling:
    """The seed lives in the guide, so weights and anchors survive saving and further training."""

    def __init__(self, guide: Any, *, bootstrap: bool, anchor: bool) -> None:
        option = "bootstrap=True" if bootstrap else "anchor=True"
        if not isinstance(guide, EnsemblePatchGuide):
            raise TypeError(f"{option} needs an EnsemblePatchGuide, not {type(guide).__name__}.")
        if guide.coupling != "joint":
            raise ValueError(
                f"{option} gives each whole component its own objective, so it needs "
                f"coupling='joint'. This guide has coupling={guide.coupling!r}."
            )
        if guide._resampling_seed is None:
            guide._resampling_seed = shared_seed(Shard())
        guide._bootstrapped = bootstrap
        self.guide, self.bootstrap, self.anchor = guide, bootstrap, anchor
        self._offsets: dict[tuple[Any, ...], Tensor] = {}

    @property
    def seed(self) -> int:
        return self.guide._resampling_seed or 0

    def weights(self, rows: Tensor) -> Tensor:
        """The weights on ``rows`` under the guide's latest draw."""
        index, by_row = self._latest()
        component = None if by_row is None else by_row.shared_index()
        component = index[..., 0] if component is None else component
        return row_weights(self.seed, self.guide.num_components, component, rows)

    def offset(self, name: str, prior: Any) -> Tensor:
        """From the prior's centre to the drawn component's anchor, in unconstrained space."""
        index, _ = self._latest()
        site = self.guide._sites[name]
        if site.subsampled:
            raise ValueError(f"anchor=True cannot anchor {name!r}, which is subsampled.")
        own = self.guide._locs[name]
        key = (name, self.seed, own.dtype, own.device)
        offsets = self._offsets.get(key)
        if offsets is None:
            with seeded(self.seed + zlib.crc32(name.encode())):
                offsets = _draw_offsets(prior, site.transform, self.guide.num_components)
            if offsets.shape[1:] != site.shape:
                raise ValueError(
                    f"anchor=True cannot use vectorised particles, since the prior of {name!r} "
                    "depends on other latents. Pass vectorize_particles=False."
                )
            # A prior that depends on other latents is anchored afresh, with the same noise.
            if torch.is_grad_enabled() and not offsets.requires_grad:
                self._offsets[key] = offsets
        return select(offsets, self.guide._slots[name].read(index, site.batch_dim))

    def _latest(self) -> tuple[Tensor, Any]:
        if self.guide._latest[0] is None:
            raise RuntimeError("A randomised model must run after its guide, as it does in SVI.")
        return self.guide._latest[0], self.guide._latest[1]


def _draw_offsets(prior: Any, transform: Any, count: int) -> Tensor:
    def draw(size: int) -> Tensor:
        values = prior.rsample((size,)) if prior.has_rsample else prior.sample((size,))
        return values if transform is None else transform.inv(values)

    anchors = draw(count)
    if transform is None:
        try:
            if prior.mean.isfinite().all():
                return anchors - prior.mean
        except NotImplementedError:
            pass
    return anchors - draw(_CENTRE_DRAWS).median(0).values
