"""Match data frames by their labels: columns to those of the fit, and rows to each other."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from .tensors import Data


def rows_by_label(table: Data, index: Data, what: str) -> Data:
    """A pandas object with its rows in the order of ``index``, or None if it has other labels."""
    if index.equals(table.index):
        return table
    if len(index) != len(table) or set(index) != set(table.index):
        return None
    if not index.is_unique:
        raise ValueError(
            f"The index of {what} is in another order than the inputs', and its labels repeat. Put "
            "them in one order, or pass one of them as .to_numpy() to match rows by position."
        )
    return table.loc[index]


def columns_by_name(frame: Data, names: Sequence[Hashable], what: str) -> Data:
    """The frame's columns that were fitted, in their order then."""
    columns = list(frame.columns)
    present = set(columns)
    missing = [name for name in names if name not in present]
    if missing or len(present) < len(columns):
        problem = f"lacks the column {missing[0]!r}" if missing else "has two columns of one name"
        raise ValueError(
            f"{what} {problem}. The fit was trained on the columns {list(names)!r:.300}, each "
            "once. Rename its columns, or pass an array in the right order."
        )
    return frame[list(names)]


@dataclass
class Columns:
    """The names of each frame that a fit was trained on, and the ``index`` of predicted rows."""

    known: list[list[str]] = field(default_factory=list)
    index: Data = None

    def with_rows_of(self, nest: Data) -> "Columns":
        """These columns, for targets that belong to the rows of ``nest``."""
        return Columns(
            self.known, next((t.index for t in _tables(nest) if hasattr(t, "iloc")), None)
        )

    def learn(self, nest: Data) -> None:
        """Remember the frames in ``nest``, unless some are known."""
        if not self.known:
            self.known = [names for table in _tables(nest) if (names := _names(table))]

    @contextmanager
    def unless_refused(self) -> Iterator[None]:
        """Forget what was learned inside, if that raises: the frame will be corrected."""
        before = self.known
        try:
            yield
        except (TypeError, ValueError, RuntimeError):
            self.known = before
            raise

    def align(self, nest: Data) -> Data:
        """``nest`` with its frames' columns in the order of training, and their rows in step."""
        tables = list(_tables(nest))
        if not tables:
            return nest
        return _map_tables(lambda table: self._columns(self._rows(table, tables)), nest)

    def _rows(self, table: Data, tables: list[Data]) -> Data:
        """``table`` in the order of the predicted rows, or of the first table of its length."""
        if not hasattr(table, "iloc"):
            return table
        first = next(t.index for t in tables if hasattr(t, "iloc") and len(t) == len(table))
        candidates = [first] if self.index is None else [self.index, first]
        for index in candidates:
            if (matched := rows_by_label(table, index, "a pandas object")) is not None:
                return matched
        raise ValueError(
            "The inputs and targets are pandas objects whose indexes differ, so their rows may not "
            "belong together. If they are in the same order, pass one of them as .to_numpy()."
        )

    def _columns(self, table: Data) -> Data:
        names = _names(table)
        if names is None and table.ndim == 1 and hasattr(table, "index"):  # It may be one row.
            known = next((k for k in self.known if set(k) == set(table.index)), None)
            return table if known is None else table[known].infer_objects()
        if not names or not self.known or names in self.known:
            return table
        best = max(self.known, key=lambda k: (len(set(k) & set(names)), len(k) == len(names)))
        if set(best).isdisjoint(names) and len(best) != len(names):
            return table  # Something else, such as targets that came as an array in training.
        return columns_by_name(table, best, "This frame")


def _names(table: Data) -> list[str] | None:
    """A frame's column names, if they are all text, as scikit-learn requires."""
    names = list(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _is_table(item: Data) -> bool:
    return hasattr(item, "to_numpy") and (hasattr(item, "columns") or hasattr(item, "iloc"))


def _tables(nest: Data) -> Iterator[Data]:
    if isinstance(nest, tuple | Mapping) or (
        isinstance(nest, list) and nest and _is_table(nest[0])
    ):
        items = nest.values() if isinstance(nest, Mapping) else nest
        for item in items:
            yield from _tables(item)
    elif _is_table(nest):
        yield nest


def _map_tables(function: Callable[[Data], Data], nest: Data) -> Data:
    if next(_tables(nest), None) is None:
        return nest
    if isinstance(nest, Mapping):
        return {key: _map_tables(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple | list):
        items = [_map_tables(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)
