"""What ``fit`` is given, as frames."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from .._core.frames import check_same_order, columns_by_name
from .._core.tensors import Data, from_arrow


def as_frame(table: Data) -> pd.DataFrame:
    if not isinstance(table := from_arrow(table), pd.DataFrame):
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
    return _without_arrow(table)


def _without_arrow(frame: pd.DataFrame) -> pd.DataFrame:
    """The same values in pandas's own types, whose dates and categories have all its methods."""
    places = [i for i, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.ArrowDtype)]
    frame = frame.copy(deep=False) if places else frame
    for place in places:
        frame.isetitem(place, from_arrow(frame.iloc[:, place].array.__arrow_array__()).array)
    return frame


def in_column_order(frame: pd.DataFrame, names: Sequence[Hashable], what: str) -> pd.DataFrame:
    """The columns that were fitted, by name. As in scikit-learn, there may be no others."""
    matched = columns_by_name(frame, names, what)
    if extra := frame.columns.difference(names, sort=False).tolist():
        raise ValueError(f"{what} has a column {extra[0]!r} that was not there in fit. Drop it.")
    return matched


def check_row_order(table: Data, **given: Data) -> None:
    """Raise if a pandas index contradicts the order of the table's rows."""
    for name, column in given.items():
        if isinstance(column, pd.Series | pd.DataFrame) and isinstance(table, pd.DataFrame):
            check_same_order(column, table.index, name)


def target_frame(y: Data, rows: int) -> pd.DataFrame:
    """One column for each target, none of which has a missing value."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if not isinstance(y := from_arrow(y), pd.Series | pd.DataFrame):
        y = check_array(y, dtype=None, ensure_2d=False, ensure_all_finite=False, input_name="y")
    frame = _without_arrow(pd.DataFrame(y)).infer_objects()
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
    shape = np.shape(given := from_arrow(given))
    if shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups has shape {shape}, but X has {rows} rows. Give each row's group, as in "
            "groups=X['shop']."
        )
    column = pd.DataFrame(given).iloc[:, 0].rename("groups")
    require_present(column.isna().to_numpy(), "groups")
    return column
