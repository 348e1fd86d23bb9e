"""``Reader``: from a frame to arrays of numbers and of levels."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from .._core.file import VERSION
from .columns import UNSEEN, Categories, Column, Dates, Numbers, column_of, numbers
from .frames import require_present

_DAY, _YEAR = 86_400, 365.2425 * 86_400
_FEWEST_NAMED = 20


class Table(NamedTuple):
    numbers: np.ndarray  # [rows, numbers and parts of dates], with NaN
    codes: np.ndarray  # [rows, columns of categories]
    exposure: np.ndarray  # [rows]

    def take(self, which: np.ndarray) -> "Table":
        return Table(*(part[which] for part in self))


class Reader:
    """Knows how each column was spelt in ``fit``.

    ``exposure`` names a column that is no input.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        exposure: Hashable | None,
        groups: np.ndarray | None,
    ) -> None:
        _require_column(frame, exposure, "exposure")
        self.exposure, self.spans = exposure, dict[Hashable, float]()
        self.columns: dict[Hashable, Column] = {}
        for name, column in frame.items():
            if name == exposure or column.isna().all():
                continue
            kind = Categories.of(column) if _names_groups(column, groups) else column_of(column)
            if isinstance(kind, Categories) and len(kind.levels) == len(frame) >= _FEWEST_NAMED:
                warnings.warn(
                    f"The column {name!r} has a new value in every row, as an identifier or free "
                    "text has, so it is ignored. Drop it, or derive columns whose values repeat.",
                    stacklevel=4,
                )
                continue
            if isinstance(kind, Dates):
                seconds = pd.Series(kind.read(column))
                self.spans[name] = seconds.max() - seconds.min()
            self.columns[name] = kind
        self.levels = {
            name: list(kind.levels)
            for name, kind in self.columns.items()
            if isinstance(kind, Categories)
        }

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"version": VERSION}

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickled estimator begins with its reader, which so can speak before the rest fails."""
        if state.pop("version", None) != VERSION:
            raise ValueError(
                "This estimator was pickled by another release of pyro-empatch. Open it with that "
                "release, or fit it again. A file from estimator.save opens in every later one."
            )
        vars(self).update(state)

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

    def time_column(self, frame: pd.DataFrame, name: Hashable | None) -> Hashable | None:
        """What orders the rows: the column ``name``, or the only dates, or else none."""
        _require_column(frame, name, "time")
        dates = [column for column, kind in self.columns.items() if isinstance(kind, Dates)]
        if name is None and len(dates) > 1:
            raise ValueError(
                f"X has the dates {dates}. Say with time= which of them orders the rows."
            )
        return next(iter(dates), None) if name is None else name

    def times(self, frame: pd.DataFrame, name: Hashable | None) -> np.ndarray:
        """That column as numbers; or without one, the rows' positions."""
        if name is None:
            return np.arange(len(frame), dtype=float)
        kind = self.columns.get(name)
        times = (
            kind.read(frame[name]) if isinstance(kind, Dates | Numbers) else numbers(frame[name])
        )
        require_present(np.isnan(times), f"The time {name!r}")
        return times


def _require_column(frame: pd.DataFrame, name: Hashable | None, option: str) -> None:
    if name is not None and (not types.is_hashable(name) or name not in frame):
        raise ValueError(f"{option} must name a column of X, not {name!r:.60}.")


def _names_groups(column: pd.Series, groups: np.ndarray | None) -> bool:
    """Whether a column has a whole number or a name of its own for each group."""
    if groups is None or types.infer_dtype(column) not in ("integer", "string"):
        return False
    pairs = pd.DataFrame({"group": groups, "value": column.to_numpy()}).drop_duplicates()
    return pairs["group"].is_unique and pairs["value"].is_unique and len(pairs) < len(column)


def _date_parts(time: np.ndarray, span: float) -> list[np.ndarray]:
    """The trend, a flag for each weekday, and the hour's and season's phases.

    ``span`` is that of the dates in ``fit``. Within one year the trend already gives the season.
    """
    days, phases = time // _DAY, [time % _DAY / _DAY]
    if span > 1.1 * _YEAR:  # By the calendar, so that a holiday has one phase in every year.
        dates = np.nan_to_num(days).astype(int).astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        phases.append((months.astype(int) % 12 + (dates - months).astype(int) / 31) / 12 + 0 * days)
    parts = [days if span > 30 * _DAY else time]
    parts += [(days + 3) % 7 == weekday for weekday in range(7)]
    return parts + [f for p in phases for f in (p, np.sin(2 * np.pi * p), np.cos(2 * np.pi * p))]
