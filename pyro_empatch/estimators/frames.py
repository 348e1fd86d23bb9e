"""What ``fit`` is given, as frames whose rows and columns are in one order."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from .._core.frames import columns_by_name, rows_by_label
from .._core.tensors import Data


def as_frame(table: Data) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        if hasattr(table, "columns"):
            return as_frame(pd.DataFrame({name: table[name].to_numpy() for name in table.columns}))
        table = table.toarray() if hasattr(table, "toarray") else table
        table = np.array(table, dtype=object) if isinstance(table, list | tuple) else table
        if isinstance(table, np.ma.MaskedArray):
            return pd.DataFrame(table)
        return pd.DataFrame(check_array(table, dtype=None, ensure_all_finite=False, input_name="X"))
    if 0 in table.shape:
        raise ValueError(f"X has shape {table.shape}, but needs at least one row and one column.")
    if table.columns.has_duplicates:
        twice = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"X has several columns named {twice!r}. Rename or drop one.")
    return table


def in_column_order(frame: pd.DataFrame, names: Sequence[Hashable], what: str) -> pd.DataFrame:
    """The columns that were fitted, by name. As in scikit-learn, there may be no others."""
    matched = columns_by_name(frame, names, what)
    if extra := frame.columns.difference(names, sort=False).tolist():
        raise ValueError(f"{what} has a column {extra[0]!r} that was not there in fit. Drop it.")
    return matched


def in_row_order(given: Data, table: Data, what: str) -> Data:
    """``given`` in the table's order, if both are pandas's and have the same labels in another."""
    if not (isinstance(given, pd.Series | pd.DataFrame) and isinstance(table, pd.DataFrame)):
        return given
    matched = rows_by_label(given, table.index, what)
    return given if matched is None else matched


def target_frame(y: Data, rows: int) -> pd.DataFrame:
    """One column for each target, none of which has a missing value."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = check_array(y, dtype=None, ensure_2d=False, ensure_all_finite=False, input_name="y")
    frame = pd.DataFrame(y).infer_objects()
    frame = frame.set_axis(["y"], axis=1) if list(frame) == [0] else frame
    if len(frame) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(frame)}. Give one target to each row.")
    for name, column in frame.items():
        require_present(column.isna().to_numpy(), f"The target {name!r}")
    return frame


def require_present(missing: np.ndarray, what: str) -> None:
    if missing.any():
        raise ValueError(
            f"{what} is missing (NaN) in {missing.sum()} row(s), first in row {missing.argmax()}. "
            "Drop those rows."
        )


def read_weights(given: Data, rows: int) -> np.ndarray:
    weights = np.asarray(1.0 if given is None else given, dtype=np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("sample_weight must not all be zero.")
    return weights


def group_column(given: Data, rows: int) -> pd.Series:
    shape = np.shape(given)
    if shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups has shape {shape}, but X has {rows} rows. Give each row's group, as in "
            "groups=X['shop']."
        )
    column = pd.DataFrame(given).iloc[:, 0].rename("groups")
    require_present(column.isna().to_numpy(), "groups")
    return column
