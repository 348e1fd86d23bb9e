"""Decide what each column holds, and read it in the same way at every call."""

import datetime
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api import types

from .spelling import (
    date_of,
    decimal_mark,
    is_day_first,
    is_missing,
    name_of,
    number_of,
    require_one_reading,
    symbol_of,
)

UNSEEN = -1
_MOST_CODES = 20


@dataclass
class Numbers:
    """A column of numbers, with the ``decimal`` mark and ``symbol`` of its text in ``fit``."""

    decimal: str | None = None
    symbol: str = ""

    def read(self, column: pd.Series) -> np.ndarray:
        symbol = _symbol(column)
        are_units = "%" in (symbol, self.symbol) or (symbol and self.symbol)
        if symbol != self.symbol and are_units and _present(column)[1]:
            raise ValueError(
                f"The column {column.name!r} is in {symbol or 'plain numbers'}, and in fit it was "
                f"in {self.symbol or 'plain numbers'}. Give it in one form both times."
            )
        return numbers(column, self.decimal)


@dataclass
class Dates:
    """A column of dates. Times in other zones are converted to ``zone``, if it had a single one.

    Otherwise each is on its own clock, which has to be at one of the ``offsets`` from UTC that
    ``fit`` saw, in seconds.
    """

    day_first: bool | None = None
    zone: datetime.tzinfo | None = None
    offsets: tuple[float, ...] = ()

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
        if self.zone is None and not self.offsets:
            raise ValueError(
                f"The column {name!r} has times with a zone, but had times without one in fit. "
                "Convert them to that clock, with .dt.tz_convert(zone).dt.tz_localize(None)."
            )
        if self.zone is not None:
            return times.tz_convert(self.zone).tz_localize(None)
        ahead = (times.tz_localize(None) - times.tz_convert(None)).total_seconds()
        if not (np.isin(ahead, self.offsets) | np.isnan(ahead)).all():
            raise ValueError(
                f"The column {name!r} is on other clocks than in fit, where it had offsets from "
                "UTC and no zone. Convert it to the zone of those, with .dt.tz_convert(zone)."
            )
        return times.tz_localize(None)


@dataclass
class Categories:
    """A column of categories. A missing value is a level, whose name is empty."""

    levels: dict[str, int]

    @classmethod
    def of(cls, column: pd.Series) -> "Categories":
        codes, names = _names(column)
        used = sorted({names[code] for code in np.unique(codes)})
        return cls({name: level for level, name in enumerate(used)})

    def read(self, column: pd.Series) -> np.ndarray:
        """Each row's level, or ``UNSEEN``. Another case stands for the only level that it can."""
        codes, names = _names(column)
        # A reader of CSV files drops the leading zeros of a code.
        loose = (
            (lambda name: name.lstrip("0") or name[:1])
            if types.is_numeric_dtype(column)
            else str.casefold
        )
        alike = dict[str, int]()
        if not self.levels.keys() >= set(names[:-1]):
            for name, level in self.levels.items():
                alike[loose(name)] = UNSEEN if loose(name) in alike else level
        return np.array([self.levels.get(name, alike.get(loose(name), UNSEEN)) for name in names])[
            codes
        ]


Column = Numbers | Dates | Categories


def column_of(column: pd.Series) -> Column:
    """How to read a column, now and at every later call."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return Categories.of(column)
    if types.is_datetime64_any_dtype(column):
        return Dates(None, column.dt.tz)
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return Numbers()
    values = _present(column)[1]
    some = values[:: len(values) // 200 + 1]
    if _mostly([date_of(value, True) or date_of(value, False) for value in some]):
        return _dates_of(column, values)
    if not any(isinstance(value, str) for value in values):
        return Numbers()
    mostly = _mostly([np.isfinite([number_of(v, mark) for mark in ".,"]).any() for v in some])
    if not mostly or any(map(_is_code, values)):
        return _levels_of(column, values)
    decimal = decimal_mark(values, column.name)
    if len(values) <= _MOST_CODES and np.isnan([number_of(v, decimal) for v in values]).any():
        return Categories.of(column)
    has_marks = any("," in str(value) or "." in str(value) for value in values)
    return Numbers(decimal if has_marks else None, _symbol(column))


def _levels_of(column: pd.Series, values: list[object]) -> Categories:
    """Its levels, unless it looks like a quantity in a spelling that is not known here."""
    is_distinct = len(values) > max(column.count() / 2, _MOST_CODES)
    if is_distinct and _mostly([any(map(str.isdigit, str(value))) for value in values]):
        raise ValueError(
            f"The column {column.name!r} has mostly distinct values such as {values[0]!r}, which "
            "are no numbers or dates in a known spelling. Convert it with pandas.to_numeric or "
            "pandas.to_datetime; drop it if it names the rows; or make its dtype 'category'."
        )
    return Categories.of(column)


def _symbol(column: pd.Series) -> str:
    """The currency or the per cent sign of a column's text, if it has one."""
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return ""
    symbols = {symbol_of(value) for value in _present(column)[1]}
    if len(symbols if "%" in symbols else symbols - {""}) > 1:
        raise ValueError(
            f"The column {column.name!r} mixes the units {sorted(s or 'none' for s in symbols)}. "
            "Convert it to one."
        )
    return max(symbols, default="")


def _dates_of(column: pd.Series, values: list[object]) -> Dates:
    first = is_day_first(values, column.name)
    times = [time for value in values if (time := date_of(value, bool(first))) and time.tzinfo]
    if len(zones := {time.tzinfo for time in times}) == 1:
        return Dates(first, zones.pop())
    return Dates(first, None, tuple(sorted({time.utcoffset().total_seconds() for time in times})))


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
        mark = decimal or decimal_mark(values, column.name, exact=exact)
        read = np.array([number_of(value, mark) for value in values])
        if decimal is None and mark != ".":  # No row may be read otherwise than it would be alone.
            require_one_reading(values, column.name)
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


def _names(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, values = _distinct(column)
    return codes, [*map(name_of, values), ""]
