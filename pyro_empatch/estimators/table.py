"""``Reader``: from a frame to arrays of numbers and of levels."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from .columns import UNSEEN, Categories, Column, Dates, Numbers, categories_of, column_of, numbers
from .frames import require_present

_DAY, _YEAR = 86_400, 365.2425 * 86_400
_OPEN_START, _OPEN_END = (1000 - 1970) * _YEAR, (2200 - 1970) * _YEAR
_FEWEST_NAMED = 20


class Table(NamedTuple):
    numbers: np.ndarray  # [rows, numbers and parts of dates], with NaN
    codes: np.ndarray  # [rows, columns of categories]
    exposure: np.ndarray  # [rows]

    def take(self, which: np.ndarray) -> "Table":
        return Table(*(part[which] for part in self))


class Reader:
    """Knows how each column was spelt in ``fit``.

    ``y`` is the first target, and ``exposure`` names a column that is no input.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        y: np.ndarray,
        exposure: Hashable | None,
        groups: np.ndarray | None,
    ) -> None:
        _require_column(frame, exposure, "exposure")
        score = pd.Series(y).rank(pct=True).to_numpy()
        self.exposure, self.spans = exposure, dict[Hashable, float]()
        self.columns: dict[Hashable, Column] = {}
        for name, column in frame.items():
            if name == exposure or column.isna().all():
                continue
            kind = column_of(column, score)
            if isinstance(kind, Numbers) and _numbers_groups(column, groups):
                kind = categories_of(column, score)
            if isinstance(kind, Categories) and len(kind.levels) == len(frame) >= _FEWEST_NAMED:
                warnings.warn(
                    f"The column {name!r} has a new value in every row, as an identifier or free "
                    "text has, so it is ignored. Drop it, or derive columns whose values repeat.",
                    stacklevel=4,
                )
                continue
            if isinstance(kind, Dates):
                seconds = pd.Series(closed(kind.read(column)))
                self.spans[name] = seconds.max() - seconds.min()
            self.columns[name] = kind
        self.levels = {
            name: list(kind.levels)
            for name, kind in self.columns.items()
            if isinstance(kind, Categories)
        }

    def __call__(self, frame: pd.DataFrame) -> Table:
        parts, codes = [np.zeros(len(frame))], []
        for name, column in frame.items():
            if isinstance(kind := self.columns.get(name), Categories):
                codes.append(kind.read(column))
            elif isinstance(kind, Dates):
                parts += _date_parts(kind.read(column), self.spans[name])
            elif kind is not None:
                parts.append(kind.read(column))
        exposure = np.ones(len(frame))
        if self.exposure is not None:
            exposure = numbers(frame[self.exposure], exact=True)
            if not (exposure > 0).all():
                row = (exposure > 0).argmin()
                raise ValueError(
                    f"The exposure {self.exposure!r} must be above 0, but is {exposure[row]:g} in "
                    f"row {row}. Drop such rows."
                )
        return Table(np.array(parts).T, np.array(codes, int).reshape(-1, len(frame)).T, exposure)

    def warn_if_all_new(self, table: Table, expected: np.ndarray) -> None:
        """Name each column that has no level from ``fit``, unless new ones are ``expected``."""
        for name, is_new in zip(
            self.levels, (table.codes == UNSEEN).all(0) & ~expected[: len(self.levels)], strict=True
        ):
            if is_new and len(table.codes) > 1:
                warnings.warn(
                    f"Every value of the column {name!r} is new, so it adds only variance. "
                    f"Check its spelling: fit saw values such as {self.levels[name][-1]!r}.",
                    stacklevel=4,
                )

    def times(self, frame: pd.DataFrame, name: Hashable | None) -> np.ndarray:
        """What orders the rows: the column ``name``, or the only dates, or else their position."""
        _require_column(frame, name, "time")
        dates = [column for column, kind in self.columns.items() if isinstance(kind, Dates)]
        if name is None and len(dates) > 1:
            raise ValueError(
                f"X has the dates {dates}. Say with time= which of them orders the rows."
            )
        if name is None and not dates:
            return np.arange(len(frame), dtype=float)
        name = dates[0] if name is None else name
        kind = self.columns.get(name)
        times = kind.read(frame[name]) if isinstance(kind, Dates) else numbers(frame[name])
        require_present(np.isnan(times), f"The time {name!r}")
        return times


def _require_column(frame: pd.DataFrame, name: Hashable | None, option: str) -> None:
    if name is not None and (not types.is_hashable(name) or name not in frame):
        raise ValueError(f"{option} must name a column of X, not {name!r:.60}.")


def _numbers_groups(column: pd.Series, groups: np.ndarray | None) -> bool:
    """Whether a column has a whole number of its own for each group."""
    if groups is None or types.infer_dtype(column) not in ("integer", "string"):
        return False
    pairs = pd.DataFrame({"group": groups, "value": column.to_numpy()}).drop_duplicates()
    return pairs["group"].is_unique and pairs["value"].is_unique and len(pairs) < len(column)


def closed(seconds: np.ndarray) -> np.ndarray:
    """These times, with NaN for open ends such as 9999-12-31."""
    return np.where((seconds > _OPEN_START) & (seconds < _OPEN_END), seconds, np.nan)


def _date_parts(seconds: np.ndarray, span: float) -> list[np.ndarray]:
    """The trend, flags for an open end and for each weekday, and the hour's and season's phases.

    ``span`` is that of the dates in ``fit``. Within one year the trend already gives the season.
    """
    time = closed(seconds)
    days, phases = time // _DAY, [time % _DAY / _DAY]
    if span > 1.1 * _YEAR:  # By the calendar, so that a holiday has one phase in every year.
        dates = np.nan_to_num(days).astype(int).astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        phases.append((months.astype(int) % 12 + (dates - months).astype(int) / 31) / 12 + 0 * days)
    parts = [days if span > 30 * _DAY else time, seconds >= _OPEN_END]
    parts += [(days + 3) % 7 == weekday for weekday in range(7)]
    return parts + [f for p in phases for f in (p, np.sin(2 * np.pi * p), np.cos(2 * np.pi * p))]
