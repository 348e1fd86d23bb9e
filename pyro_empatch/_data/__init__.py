"""Turning what users pass as data into checked tensors and batches."""

from .batches import (
    Arguments,
    Arrange,
    Batch,
    Batches,
    first_rows,
    hold_out,
    is_stream,
    open_batches,
)
from .digests import digest, fingerprint
from .loaders import in_order
from .memory import require_memory
from .processes import (
    GLOBAL_STATE,
    Seed,
    Shard,
    from_each_process,
    generators,
    join_processes,
    seed_from,
    seeded,
    shared_seed,
)
from .tables import Columns
from .tensors import (
    Data,
    Placement,
    as_tensors,
    check_finite,
    check_option,
    count_rows,
    is_count,
    is_graph,
    is_opaque,
    lengths_in,
    map_tensors,
    naming_nans,
    tensors_in,
)
