"""Decide what each column holds, and read it in the same way at every call."""

import datetime
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from pandas.api import types

from .spelling import date_of, decimal_mark, is_day_first, is_missing, name_of, number_of

UNSEEN = -1
_MOST_CODES, _HUGE = 20, 1e15
_NINES = np.array([-99, *(sign * (10**power - 1) for power in range(3, 13) for sign in (1, -1))])


@dataclass
class Numbers:
    """A column of numbers, whose values in ``fit`` lay from ``low`` to ``high``."""

    decimal: str | None = None
    low: float = np.nan
    high: float = np.nan

    def read(self, column: pd.Series) -> np.ndarray:
        """Floats, with NaN for fill values: nines or huge numbers that lie far from the rest."""
        values = numbers(column, self.decimal)
        beyond, span = np.maximum(self.low - values, values - self.high), self.high - self.low
        if not (beyond > 0).any():
            return values
        nines = np.isin(np.trunc(values), _NINES) & (
            (beyond > span) | (values < 0) & (self.low >= 0)
        )
        return np.where(nines | (abs(values) >= _HUGE) & (beyond > 1e6 * span), np.nan, values)


@dataclass
class Dates:
    """A column of dates. Times in other zones are converted to ``zone``, if it had a single one."""

    day_first: bool | None = None
    zone: datetime.tzinfo | None = None
    has_zones: bool = False

    def read(self, column: pd.Series) -> np.ndarray:
        """Seconds since 1970 on the local clock."""
        if types.is_datetime64_any_dtype(column):
            clock = self._local(pd.DatetimeIndex(column), column.name).to_numpy("datetime64[s]")
        else:
            codes, values = _present(column)
            first = is_day_first(values, column.name) if self.day_first is None else self.day_first
            dates = [date_of(value, bool(first)) for value in values]
            if None in dates:
                raise ValueError(
                    f"The column {column.name!r} must hold dates, all spelt in one way, but has "
                    f"{values[dates.index(None)]!r}. Correct that, or use pandas.to_datetime."
                )
            moments = [
                self._local(time, column.name).asm8.astype("datetime64[s]") for time in dates
            ]
            clock = np.array([*moments, "NaT"], dtype="datetime64[s]")[codes]
        return np.where(np.isnat(clock), np.nan, clock.astype(np.int64))

    def _local(self, times: pd.DatetimeIndex, name: Hashable) -> pd.DatetimeIndex:
        if times.tz is None:
            return times
        if not self.has_zones:
            raise ValueError(
                f"The column {name!r} has times with a zone, but had times without one in fit. "
                "Convert them to that clock, with .dt.tz_convert(zone).dt.tz_localize(None)."
            )
        return (times if self.zone is None else times.tz_convert(self.zone)).tz_localize(None)


@dataclass
class Categories:
    """A column of categories. A missing value is a level, whose name is empty."""

    cased: bool = False
    levels: dict[str, int] = field(default_factory=dict)

    def read(self, column: pd.Series) -> np.ndarray:
        """Each row's level, or ``UNSEEN``."""
        codes, names = _names(column, self.cased)
        known = self.levels
        if types.is_numeric_dtype(column):  # A reader of CSV files drops a code's leading zeros.
            known = {name.lstrip("0") or name[:1]: level for name, level in known.items()} | known
        return np.array([known.get(name, UNSEEN) for name in names])[codes]


Column = Numbers | Dates | Categories


def column_of(column: pd.Series, score: np.ndarray) -> Column:
    """How to read a column. ``score`` ranks the targets."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return categories_of(column, score)
    if types.is_datetime64_any_dtype(column):
        return Dates(None, column.dt.tz, column.dt.tz is not None)
    decimal = None
    if not (types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column)):
        values = _present(column)[1]
        some = values[:: len(values) // 200 + 1]
        if _mostly([date_of(v, True) or date_of(v, False) for v in some]):
            return _dates_of(column, values)
        if any(isinstance(value, str) for value in values):
            mostly = _mostly([np.isfinite([number_of(v, m) for m in ".,"]).any() for v in some])
            if not mostly or any(map(_is_code, values)):
                return categories_of(column, score)
            decimal = decimal_mark(values, column.name)
            if (
                len(values) <= _MOST_CODES
                and np.isnan([number_of(v, decimal) for v in values]).any()
            ):
                return categories_of(column, score)
            decimal = decimal if any("," in str(v) or "." in str(v) for v in values) else None
    floats = numbers(column, decimal)
    plain = floats[(abs(floats) < _HUGE) & ~np.isin(np.trunc(floats), _NINES)]
    return Numbers(decimal, plain.min(), plain.max()) if len(plain) else Numbers(decimal)


def _dates_of(column: pd.Series, values: list[object]) -> Dates:
    first = is_day_first(values, column.name)
    times = (date_of(value, bool(first)) for value in values)
    zones = {time.tzinfo for time in times if time is not None} - {None}
    return Dates(first, next(iter(zones)) if len(zones) == 1 else None, bool(zones))


def categories_of(column: pd.Series, score: np.ndarray) -> Categories:
    """Its levels. Letter case counts only if the targets differ with it beyond doubt."""
    (codes, names), folded = _names(column, True), _names(column, False)[1]
    cased = False
    if len(set(folded)) < len(set(names)):
        keys = {"name": pd.factorize(np.array(names, object))[0][codes], "score": score}
        rows = pd.DataFrame(keys | {"folded": pd.factorize(np.array(folded, object))[0][codes]})
        within, left = (
            (rows["score"] - rows.groupby(key)["score"].transform("mean")).pow(2).sum()
            for key in ("name", "folded")
        )
        count = rows["name"].nunique()
        extra = count - rows["folded"].nunique()
        cased = (left - within) * (len(rows) - count) > within * (extra + 20 * extra**0.5) + 1e-6
    used = sorted({(names if cased else folded)[code] for code in np.unique(codes)})
    return Categories(bool(cased), {name: level for level, name in enumerate(used)})


def _is_code(value: object) -> bool:
    """Whether text is digits that a float would not keep: a leading zero, or too many."""
    text = value.strip() if isinstance(value, str) else ""
    return text.isdigit() and (len(text) > 15 or (len(text) > 1 and text[0] == "0"))


def _mostly(matches: list[object]) -> bool:
    return len(matches) > 0 and sum(map(bool, matches)) >= 0.9 * len(matches)


def numbers(column: pd.Series, decimal: str | None = None, *, exact: bool = False) -> np.ndarray:
    """A column as floats, with NaN where it is missing. Durations count in seconds."""
    if types.is_complex_dtype(column):
        raise ValueError(f"Complex data not supported, as in the column {column.name!r}.")
    if types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    if types.is_numeric_dtype(column):
        floats = column.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        codes, values = _present(column)
        decimal = decimal or decimal_mark(values, column.name, exact=exact)
        read = np.array([number_of(value, decimal) for value in values])
        if np.isnan(read).any():
            raise ValueError(
                f"The column {column.name!r} must hold numbers, all spelt in one way, but has "
                f"{values[np.isnan(read).argmax()]!r}. Correct that, or replace it by NaN. For "
                "codes, make the column's dtype 'category' in fit."
            )
        floats = np.append(read, np.nan)[codes]
    if np.isinf(floats).any():
        raise ValueError(
            f"The column {column.name!r} holds infinity, first in row {np.isinf(floats).argmax()}. "
            "Replace it by NaN or a finite number."
        )
    return floats


def _distinct(column: pd.Series) -> tuple[np.ndarray, list[object]]:
    """Each cell's place among the distinct values, or −1 if it is missing, and those values."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"The column {column.name!r} holds a collection ({error}), but each argument must be "
            "a string, a number or a date."
        ) from None
    return codes, list(values)


def _present(column: pd.Series) -> tuple[np.ndarray, list[object]]:
    """As ``_distinct``, where words such as "n/a" are missing too."""
    codes, values = _distinct(column)
    kept = np.array([not is_missing(value) for value in values] + [False])
    places = np.where(kept, kept.cumsum() - 1, -1)
    return places[codes], [values[place] for place in np.flatnonzero(kept)]


def _names(column: pd.Series, cased: bool) -> tuple[np.ndarray, list[str]]:
    codes, values = _distinct(column)
    return codes, [name if cased else name.casefold() for name in [*map(name_of, values), ""]]
