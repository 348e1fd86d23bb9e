"""A user's data as the batches that a fit predicts on."""

import torch

from .._core.batches import Arguments, Batches, in_order, is_stream, open_batches
from .._core.processes import Shard
from .._core.targets import Targets
from .._core.tensors import Data, map_tensors, tensors_in
from .._program.calling import with_targets, without_targets
from .fit import Fit

_BATCH_SIZE = 256


def batches_for(
    fit: Fit, data: Data, size: int | None, shard: Shard = Shard(), *, targets: bool = True
) -> Batches:
    arrange = with_targets(fit.model, fit.columns)
    if not targets:
        arrange = without_targets(fit.model, is_stream(data), fit.columns)
    local = [name for member in fit.members for name in member.record.rows.local]
    if local and size is not None:
        raise ValueError(
            f"The latent {local[0]!r} has a value for each row, so leave batch_size out."
        )
    size = _BATCH_SIZE if size is None and fit.lifted else size
    return open_batches(in_order(data, ordered=not targets), arrange, size, shard=shard)


def whole_data(fit: Fit, data: Data, batch_size: int | None) -> list[Arguments]:
    """All the data in memory: in batches for a lifted model, and as one for a hand-written one."""
    if fit.lifted is None and not is_stream(data):  # The model may mask NaNs itself.
        return [with_targets(fit.model, fit.columns)(data)]
    batches = [batch.args for batch in batches_for(fit, data, batch_size or 1024).epoch()]
    if fit.is_direct or len(batches) == 1:
        return batches
    columns = iter(
        [
            torch.cat(parts) if parts[0].dim() else parts[0]
            for parts in zip(*map(tensors_in, batches), strict=True)
        ]
    )
    return [map_tensors(lambda _: next(columns), batches[0])]


def require_targets(y: Targets | None) -> Targets:
    if y is None:
        raise ValueError("The model observed nothing. Include the targets in the data.")
    return y
