"""Match data frames by their labels: columns to those of the fit, and no row by a guess."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from .tensors import Data, from_arrow


def check_same_order(table: Data, index: Data, what: str) -> None:
    """Raise if a pandas object has the labels of ``index`` in another order.

    Its rows could belong by label, or by position after one side has been given a fresh index.
    """
    if not index.equals(table.index) and set(index) == set(table.index):
        raise ValueError(
            f"The index of {what} is in another order than the inputs', so it is unclear which "
            "rows belong together. To match them by label, pass y.loc[X.index]; to match them by "
            "position, y.to_numpy()."
        )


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
        """``nest`` with its frames' columns in the order of training, once their rows agree."""
        tables = list(_tables(nest))
        if not tables:
            return nest
        self._check_rows([table for table in tables if hasattr(table, "iloc")])
        return _map_tables(self._columns, nest)

    def _check_rows(self, tables: list[Data]) -> None:
        """Each has to have the index of the predicted rows, or of the first table of its length."""
        for table in tables:
            first = next(other.index for other in tables if len(other) == len(table))
            for index in (first,) if self.index is None else (self.index, first):
                check_same_order(table, index, "a pandas object")
            if not first.equals(table.index):
                raise ValueError(
                    "The inputs and targets are pandas objects whose indexes differ, so their rows "
                    "may not belong together. If they are in the same order, pass one of them as "
                    ".to_numpy()."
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
    elif _is_table(table := from_arrow(nest)):
        yield table


def _map_tables(function: Callable[[Data], Data], nest: Data) -> Data:
    if next(_tables(nest), None) is None:
        return nest
    if isinstance(nest, Mapping):
        return {key: _map_tables(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple | list):
        items = [_map_tables(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(from_arrow(nest))
