"""Read a table's columns, and turn them into the network's inputs."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Literal

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler
from sklearn.utils import check_array
from torch import Tensor

from .._core.tensors import Data

Kind = Literal["numbers", "dates", "categories"]
_DATES = ("date", "datetime", "datetime64")
_CODES = 20
"""A column of texts that spell numbers holds categories if it has no more distinct ones."""
_CATEGORIES = 100
_SOFT_LIMIT = 3.0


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


def kind_of(column: pd.Series) -> Kind:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "categories"
    if types.infer_dtype(column) in _DATES:
        return "dates"
    if not (types.is_object_dtype(column) or types.is_string_dtype(column)):
        return "numbers"
    values = _distinct(column)[1]
    texts = np.array([isinstance(each, str) for each in values], dtype=bool)
    words = values[np.isnan(_parsed(values)) & texts]
    if texts.any() and len(values) - len(words) <= max(_CODES, 9 * len(words)):
        return "categories"
    if len(words):
        raise ValueError(
            f"The column {column.name!r} holds numbers, but also {words[0]!r}. Replace that "
            "by NaN if it marks a missing value, or make the column's dtype 'category'."
        )
    return "numbers"


def _parsed(values: np.ndarray) -> np.ndarray:
    """The number that each value is or spells, or NaN."""
    plain = [each if isinstance(each, Real | np.bool_ | str) else None for each in values]
    return pd.to_numeric(pd.Series(plain, dtype=object), errors="coerce").to_numpy(np.float64)


def _distinct(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's place among the distinct values, or −1 if it is missing, and those values."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"The column {column.name!r} holds a collection ({error}), but each argument must be "
            "a string, a number or a date."
        ) from None
    return codes, np.asarray(values, dtype=object)


def cleaned(frame: pd.DataFrame, kinds: Sequence[Kind]) -> pd.DataFrame:
    """The columns, numbered, as floats with NaN or as texts."""
    readers = {"categories": _texts, "dates": _seconds, "numbers": numbers}
    each = (readers[kind](column) for kind, (_, column) in zip(kinds, frame.items(), strict=True))
    return pd.DataFrame(dict(enumerate(each)))


def _texts(column: pd.Series) -> pd.Series:
    """A column's values as the names of categories.

    1, 1.0 and "1" are one category, since a missing value turns integers into floats.
    """
    codes, values = _distinct(column)
    pairs = zip(values, _parsed(values), strict=True)
    names = [f"={number if abs(number) < 2**53 else text}" for text, number in pairs]
    return pd.Series(np.array([*names, "missing"], dtype=object)[codes], dtype=object)


def _seconds(column: pd.Series) -> np.ndarray:
    if column.notna().any() and types.infer_dtype(column) not in _DATES:
        raise ValueError(f"The column {column.name!r} held dates in fit. Use pandas.to_datetime.")
    return numbers(pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC"))


def numbers(column: pd.Series) -> np.ndarray:
    """A column as floats. Durations count in seconds."""
    column = column.infer_objects()
    if column.isna().all():
        return np.full(len(column), np.nan)
    if types.infer_dtype(column) in _DATES:
        raise ValueError(f"The column {column.name!r} must hold numbers, not dates.")
    if types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    if types.is_complex_dtype(column):
        raise ValueError(f"Complex data not supported, as in the column {column.name!r}.")
    try:
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The column {column.name!r} must hold numbers ({error}).") from None
    if np.isinf(values).any():
        raise ValueError(
            f"The column {column.name!r} holds infinity, first in row {np.isinf(values).argmax()}. "
            "Replace it by NaN or a finite number."
        )
    return values


def in_column_order(frame: pd.DataFrame, names: Sequence[Hashable], what: str) -> pd.DataFrame:
    """The columns that were fitted, by name."""
    if missing := [name for name in names if name not in frame]:
        raise ValueError(f"{what} lacks the column {missing[0]!r}, which was there in fit.")
    if extra := [name for name in frame if name not in names]:
        raise ValueError(f"{what} has a column {extra[0]!r} that was not there in fit. Drop it.")
    return frame[list(names)]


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
        if column.isna().any():
            raise ValueError(
                f"The target {name!r} is missing (NaN) in {column.isna().sum()} row(s), first in "
                f"row {column.isna().argmax()}. Drop those rows."
            )
    return frame


class Features:
    """Scaled numbers, flags for missing ones, and indicators of categories.

    Whatever is constant in training is left out, so that it can never move a prediction.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        texts = [name for name in frame if frame[name].dtype == object]
        numeric = [name for name in frame if name not in texts]
        # The first scaler serves columns that are mostly one value; the second resists outliers.
        numbers = make_pipeline(
            SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True),
            StandardScaler(),
            RobustScaler(quantile_range=(5, 95), unit_variance=True),
        )
        categories = OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=2,
            max_categories=_CATEGORIES,
            sparse_output=False,
            dtype=np.float32,
        )
        parts = [("numbers", numbers, numeric), ("categories", categories, texts)]
        self.transformer = ColumnTransformer(parts).set_output(transform="default")
        self.varies = np.ptp(self.transformer.fit_transform(frame), axis=0) > 0

    def __call__(self, frame: pd.DataFrame) -> Tensor:
        x = torch.from_numpy(self.transformer.transform(frame)[:, self.varies]).double()
        x = x if x.shape[1] else x.new_zeros(len(x), 1)
        return x.div_(_SOFT_LIMIT).asinh_().mul_(_SOFT_LIMIT)
