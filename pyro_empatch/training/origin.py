"""Centre the targets that the network's precision cannot hold, or refuse them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._core.batches import Batches
from .._core.processes import Shard, all_gather
from .._core.targets import Weighted
from .._core.tensors import Data
from .._program.calling import placement_of
from ..network.likelihoods import Regression
from ..prediction.fit import Fit

_FINEST, _PARTS = 2**-10, 3
"""Rounding may take this share of the targets' spread. So many singles hold any double."""


def adopt_origin(fit: Fit, rows: Batches, shard: Shard) -> None:
    """Put a regression's origin at its targets' mean, if that is large beside their spread."""
    assert fit.lifted is not None
    likelihood, args = fit.lifted.likelihood, [batch.args for batch in rows.epoch()]
    precision = torch.finfo(placement_of(fit.model).precise.dtype or torch.get_default_dtype())
    for site, head in fit.heads.items():
        given = [_targets_of(y, site) for _, y in args]
        if head.tempers != "scale" or head.origin is not None or not isinstance(given[0], Tensor):
            continue
        axis = head.output_axis(given[0].shape)
        y = torch.cat([_by_output(part, axis) for part in given])
        mean = y.nanmean(0).nan_to_num()
        mean, spread = all_gather((mean, (y - mean).square().nanmean(0).sqrt()), shard)[0]
        if (
            (spread > 0) & ((spread**2 > precision.max / 1e4) | (spread**2 < precision.tiny))
        ).any():
            raise ValueError(
                f"The targets have a standard deviation of {spread.max():.3g}, whose square the "
                "network's precision cannot hold. Give them in other units, or use net.double()."
            )
        if not ((spread > 0) & (precision.eps * mean.abs() > _FINEST * spread)).any():
            continue
        if head is not likelihood or not isinstance(head, Regression):
            raise ValueError(
                f"The targets lie too far from 0, at {mean.abs().max():.3g}, for the network's "
                "precision to tell them apart. Subtract their mean, or use net.double()."
            )
        parts = []
        for _ in range(_PARTS):
            parts.append(mean.float())
            mean = mean - parts[-1]
        head.origin = torch.stack(parts).to(head.temperature)


def _targets_of(y: Data, site: str) -> Data:
    y = y.targets if isinstance(y, Weighted) else y
    return {str(key): part for key, part in y.items()}.get(site) if isinstance(y, Mapping) else y


def _by_output(y: Tensor, axis: int | None) -> Tensor:
    """[values, outputs], in double precision."""
    y = y.to("cpu", torch.float64)
    return y.reshape(-1, 1) if axis is None else y.movedim(axis, -1).reshape(-1, y.shape[axis])
