"""What the regressor and the classifier share: their options, their tables and their fit."""

import copy
import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn
from tqdm.auto import tqdm

from .. import predict
from .._core.tensors import Data
from ..network import Likelihood
from ..network.describing import LikelihoodName
from ..prediction import Prediction, sample_outputs
from .columns import Numbers, categories_of
from .features import Features
from .frames import (
    as_frame,
    group_column,
    in_column_order,
    in_row_order,
    read_weights,
    target_frame,
)
from .network import TableNetwork, patched
from .plots import Curves, plot_effect
from .rows import Rows, canonical, folds, joined
from .search import Candidate, Pair, Search, Winner, longest_rung
from .table import Reader, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RandomState = int | np.random.RandomState | None
Validation = Literal["random", "latest"]
BATCH_SIZE, _QUIET_SECONDS = 4096, 10
_GENERATOR = threading.RLock()


class TableEstimator(BaseEstimator):
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}
    _widest_prior: ClassVar[float] = np.inf

    def __init__(
        self,
        num_components: int | None = None,
        *,
        validation: Validation = "random",
        time: Hashable | None = None,
        width: int = 96,
        depth: int = 3,
        max_steps: int | None = None,
        progress: bool = True,
        random_state: RandomState = None,
    ) -> None:
        self.num_components, self.width, self.depth = num_components, width, depth
        self.validation, self.time, self.max_steps = validation, time, max_steps
        self.progress, self.random_state = progress, random_state

    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit the estimator to a table, and return it. A fit that fails leaves it as it was.

        :param sample_weight: how often each row counts.
        :param groups: each row's group, such as its shop or patient. A group is never both trained
            on and held out, so the calibration holds for new groups.
        """
        self._check_options()
        y, sample_weight, groups = (
            in_row_order(given, X, name)
            for given, name in ((y, "y"), (sample_weight, "sample_weight"), (groups, "groups"))
        )
        twin = copy.copy(self)
        with _seeded(self.random_state), torch.inference_mode(False):
            twin._fit(as_frame(X), y, sample_weight, groups)
        self.__dict__ = dict(vars(twin))
        return self

    def _check_options(self) -> None:
        for name in ("num_components", "width", "depth", "max_steps"):
            if getattr(self, name) is not None or name in ("width", "depth"):
                _require_count(name, getattr(self, name))
        if self.validation not in ("random", "latest"):
            raise ValueError(f"validation must be 'random' or 'latest', not {self.validation!r}.")
        if self.time is not None and self.validation != "latest":
            raise ValueError("time orders the rows for validation='latest'. Pass that too.")

    def _fit(self, frame: pd.DataFrame, y: Data, sample_weight: Data, groups: Data) -> None:
        targets, weights = target_frame(y, len(frame)), read_weights(sample_weight, len(frame))
        validate_data(self, frame, skip_check_array=True)
        self._names = list(frame)
        self._target_names, self._is_named = list(targets), isinstance(y, pd.DataFrame)
        self.n_outputs_, self._is_flat = targets.shape[1], np.ndim(np.asarray(y)) == 1
        if len(counted := np.flatnonzero(weights)) < 2:
            raise ValueError("There is only 1 sample to learn from. At least one is held out.")
        numbers = self._read_targets(targets)[counted]
        frame = frame if len(counted) == len(frame) else frame.iloc[counted]
        if groups is not None:
            column = group_column(groups, len(weights)).iloc[counted]
            groups = categories_of(column, numbers[:, 0]).read(column)
        self._reader = Reader(frame, numbers[:, 0], getattr(self, "exposure", None), groups)
        times = self._reader.times(frame, self.time) if self.validation == "latest" else None
        table = self._reader(frame)
        kept = np.flatnonzero(~self._left_out(table, numbers, counted))
        order, weights = canonical(table.take(kept), numbers[kept], weights[counted][kept])
        order = kept[order]
        groups, times = (None if column is None else column[order] for column in (groups, times))
        table, numbers = table.take(order), numbers[order]
        rows, splits = self._rows(table, numbers, weights, groups, times)
        most = self.max_steps or longest_rung(len(order))
        bar = tqdm(unit="step", delay=_QUIET_SECONDS, leave=False, disable=not self.progress)
        with bar, warnings.catch_warnings():  # A batch of skewed targets can look badly scaled.
            warnings.filterwarnings("ignore", "The targets, which lie from")
            winner = Search(self._build, self._calibrate, most, bar).run(rows, splits)
            self._carry_over(winner)
        (model, guide), self.n_steps_ = winner.pair, winner.steps
        # In single precision a row's prediction would depend a little on the rest of its batch.
        self.model_, self.guide_ = model.double().eval(), guide.double()
        self._finish(table, numbers, grouped=groups is not None)

    def _rows(
        self,
        table: Table,
        numbers: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        times: np.ndarray | None,
    ) -> tuple[Rows, Iterator[tuple[Rows, Rows]]]:
        """All rows, encoded, and their splits into rows to train on and to hold out."""
        sizes = [len(levels) for levels in self._reader.levels.values()]
        y, work = self._for_training(numbers, table.exposure / table.exposure.mean())
        self._features = features = Features(table, sizes, work, groups, times)
        self._pooled, x = features.learn(table, work, weights)
        units = np.arange(len(x)) if groups is None else groups
        parts = (x, y.squeeze(1) if y.shape[1] == 1 else y, (weights / weights.max()), units)
        rows = Rows(*(_single(part) for part in parts))

        def encoded(train: np.ndarray, held: np.ndarray) -> tuple[Rows, Rows]:
            """Both sides, with effects that are learned from the first."""
            pooled, x = features.learn(table.take(train), work[train], weights[train])
            new = features(table.take(held), pooled)
            known = rows.take(held)
            # A held-out group is judged as new, and as known from its own other rows.
            views = [known._replace(x=_single(new))]
            if features.nested.any():
                views.append(known)
            return Rows(_single(x), *(part[train] for part in rows[1:])), joined(views)

        return rows, (encoded(*fold) for fold in folds(numbers[:, 0], groups, times))

    def _build(self, rows: Rows, candidate: Candidate) -> Pair:
        outputs, likelihood, shape = self._head()
        numbers = self._features.bounded if candidate.embedded else []
        sizes = [*[self.width] * self.depth, outputs]
        net = TableNetwork(rows.x, numbers, self._features.num_carried, sizes, shape)
        # Few rows gain from more components, and from more unlike ones. Many crowd their matrices.
        count = self.num_components or (16 if len(rows.y) < 2000 else 8)
        signs = len(rows.y) < 3000
        prior_scale = min(candidate.prior_scale, self._widest_prior)
        return patched(net, likelihood, len(rows.y), prior_scale, count, signs)

    def encode(self, X: Data, y: Data = None) -> tuple[Tensor, ...]:
        """The arguments of ``model_`` for these rows, as for ``predict`` or ``diagnose``."""
        frame = self._as_fitted(X)
        table = self._reader(frame)
        self._reader.warn_if_all_new(table, self._features.nested)
        x = torch.from_numpy(self._features(table, self._pooled))
        if y is None:
            return (x,)
        targets = target_frame(in_row_order(y, X, "y"), len(x))
        if self._is_named and isinstance(y, pd.DataFrame):
            targets = in_column_order(targets.set_axis(y.columns, axis=1), self._target_names, "y")
        if targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} columns, but fit had {self.n_outputs_}.")
        return x, torch.from_numpy(self._as_numbers(targets)).squeeze(1)

    def plot_effect(self, X: Data, column: Hashable, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the mean prediction for ``X`` as one ``column`` varies, and return the axes.

        The dark band spans the components. A regressor's light one is the rows' mean 90% interval.
        """
        frame = self._as_fitted(X)
        kinds = {self._reader.exposure: Numbers(), **self._reader.columns}
        if column is None or column not in kinds:
            used = list(self._reader.columns)[:10]
            raise ValueError(f"The fit uses no column {column!r}. It uses {used}.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Every value of the column")
            return plot_effect(frame, frame[column], kinds[column], self._curves, ax)

    def _as_fitted(self, X: Data) -> pd.DataFrame:
        """``X`` with the columns of ``fit``, in their order."""
        check_is_fitted(self, "model_")
        frame = as_frame(X)
        named = hasattr(self, "feature_names_in_") and hasattr(X, "columns")
        if named or (hasattr(X, "columns") and set(frame) == set(self._names)):
            frame = in_column_order(frame, self._names, "X")
        validate_data(self, frame, reset=False, skip_check_array=True)
        return frame.set_axis(self._names, axis=1)

    def _predict(self, x: Tensor) -> Prediction:
        with _on_cpu():
            return predict(self.model_, self.guide_, x, batch_size=BATCH_SIZE)

    def _outputs(self, x: Tensor) -> Tensor:
        """[components, rows, outputs]."""
        with _on_cpu():
            return sample_outputs(self.model_, self.guide_, x, batch_size=BATCH_SIZE)

    def _draws(self, X: Data, n_samples: int, random_state: RandomState) -> np.ndarray:
        """[rows, targets, draws]. Each draw takes one component."""
        (x,) = self.encode(X)
        _require_count("n_samples", n_samples)
        with _seeded(self.random_state if random_state is None else random_state), torch.no_grad():
            draws = self._predict(x).sample(n_samples)
        return draws.movedim(0, -1).reshape(len(x), self.n_outputs_, n_samples).numpy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, targets: pd.DataFrame) -> np.ndarray:
        """The training targets as numbers [rows, targets]."""
        return self._as_numbers(targets)

    def _as_numbers(self, targets: pd.DataFrame) -> np.ndarray:
        raise NotImplementedError

    def _left_out(self, table: Table, numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Which rows are not to be learned from. ``places`` are their positions in ``X``."""
        return np.zeros(len(numbers), bool)

    def _for_training(
        self, numbers: np.ndarray, exposure: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The targets as training takes them, and on the scale on which levels' effects add."""
        raise NotImplementedError

    def _head(self) -> tuple[int, Likelihood | LikelihoodName, nn.Module]:
        """The number of the network's outputs, its likelihood, and a layer that shapes them."""
        raise NotImplementedError

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        raise NotImplementedError

    def _carry_over(self, winner: Winner) -> None:
        """Adapt the calibration to the fit that has seen all rows."""

    def _finish(self, table: Table, numbers: np.ndarray, *, grouped: bool) -> None:
        """The last step of ``fit``, on its rows. ``model_`` and ``guide_`` are set."""

    def _curves(self, frame: pd.DataFrame) -> Curves:
        raise NotImplementedError


def _single(values: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.float() if tensor.is_floating_point() else tensor


def _require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}.")


def _on_cpu() -> AbstractContextManager[object]:
    """A device's context slows every operation, so it is entered only where it is needed."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


@contextmanager
def _seeded(random_state: RandomState) -> Iterator[None]:
    """Run on the CPU with torch's generator seeded, and then restore it."""
    with _GENERATOR, _on_cpu(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(check_random_state(random_state).randint(2**31)))
        yield
