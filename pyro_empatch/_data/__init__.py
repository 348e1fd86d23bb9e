"""Turning what users pass as data into checked tensors and batches."""

from .batches import Arguments, Arrange, Batch, Batches, Shard, hold_out, is_stream, open_batches
from .memory import require_memory
from .processes import GLOBAL_STATE, from_each_process, join_processes, seeded, shared_seed
from .tensors import (
    Data,
    Placement,
    as_tensors,
    check_finite,
    check_option,
    count_rows,
    is_count,
    lengths_in,
    map_tensors,
    tensors_in,
)
