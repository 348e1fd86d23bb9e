"""A user's data as the batches that a fit predicts on."""

from .._core.batches import Arguments, Batches, concatenated, is_stream, open_batches
from .._core.loaders import in_order
from .._core.processes import Shard
from .._core.targets import Targets
from .._core.tensors import Data
from .._program.calling import with_targets, without_targets
from .fit import Fit

_BATCH_SIZE = 256


def batches_for(
    fit: Fit, data: Data, size: int | None, shard: Shard = Shard(), *, targets: bool | None = True
) -> Batches:
    """The batches, with their ``targets``, without them, or with None as they come."""
    arrange = with_targets(fit.model, fit.columns, optional=targets is None)
    if targets is False:
        arrange = without_targets(fit.model, is_stream(data), fit.columns)
    local = [name for member in fit.members for name in member.record.rows.local]
    if local and size is not None:
        raise ValueError(
            f"The latent {local[0]!r} has a value for each row, so leave batch_size out."
        )
    size = _BATCH_SIZE if size is None and fit.lifted else size
    return open_batches(in_order(data, ordered=targets is False), arrange, size, shard=shard)


def whole_data(fit: Fit, data: Data, batch_size: int | None) -> list[Arguments]:
    """All the data in memory: in batches for a lifted model, and as one for a hand-written one."""
    if fit.lifted is None and not is_stream(data):  # The model may mask NaNs itself.
        return [with_targets(fit.model, fit.columns)(data)]
    batches = [batch.args for batch in batches_for(fit, data, batch_size or 1024).epoch()]
    return batches if fit.is_direct or len(batches) == 1 else [concatenated(batches)]


def require_targets(y: Targets | None) -> Targets:
    if y is None:
        raise ValueError("The model observed nothing. Include the targets in the data.")
    return y
