"""What the regressor and the classifier share: their options, their tables and their fit."""

import copy
import warnings
from collections.abc import Hashable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn
from tqdm.auto import tqdm

from .. import predict
from .._core.file import Location, write
from .._core.tensors import Data, from_arrow, require_memory
from ..network import Likelihood
from ..network.describing import LikelihoodName
from ..prediction import Prediction, sample_outputs
from ..prediction.kinds import resolve
from ..storage.migrations import read
from ..storage.packing import pack, unpack
from .columns import Categories, Numbers
from .features import Features
from .forecasting import Horizon
from .frames import (
    as_frame,
    check_row_order,
    group_column,
    in_column_order,
    read_weights,
    target_frame,
)
from .network import Embedding, TableNetwork, patched
from .plots import Curves, plot_effect
from .rows import Rows, canonical, folds, joined
from .search import Candidate, Pair, Search, Winner, longest_rung
from .seeding import RandomState, on_the_cpu, seeded
from .state import decode_state, encode_state
from .table import Reader, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Validation = Literal["random", "latest"]
BATCH_SIZE, _QUIET_SECONDS, _FEW_GROUPS = 4096, 10, 200
_LARGEST_BATCH, _BYTES_A_SCALAR = 1024, 48


class TableEstimator(BaseEstimator):
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}
    _widest_prior: ClassVar[float] = np.inf
    _kind: ClassVar[str]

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
        check_row_order(X, y=y, sample_weight=sample_weight, groups=groups)
        twin = copy.copy(self)
        with seeded(self.random_state), torch.inference_mode(False):
            twin._fit(as_frame(X), from_arrow(y), sample_weight, groups)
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
            groups = Categories.of(column).read(column)
        self._reader = Reader(frame, getattr(self, "exposure", None), groups)
        table, times, self._horizon = self._reader(frame), None, None
        if self.validation == "latest":
            time = self._reader.time_column(frame, self.time)
            times = self._reader.times(frame, time)
            self._horizon = None if time is None else Horizon.of(time, times)
        order, weights, copies = canonical(table, numbers, weights[counted])
        groups, times = (None if column is None else column[order] for column in (groups, times))
        table, numbers = table.take(order), numbers[order]
        rows, splits = self._rows(table, numbers, weights, groups, times, copies)
        most = self.max_steps or longest_rung(len(order))
        bar = tqdm(unit="step", delay=_QUIET_SECONDS, leave=False, disable=not self.progress)
        with bar, warnings.catch_warnings():  # A batch of skewed targets can look badly scaled.
            warnings.filterwarnings("ignore", "The targets, which lie from")
            search = Search(self._build, self._calibrate, most, bar)
            winner = search.run(rows, splits, every_split=times is not None or _are_few(groups))
            self._carry_over(winner, grouped=groups is not None)
        (model, guide), self.n_steps_ = winner.pair, winner.steps
        # In single precision a row's prediction would depend a little on the rest of its batch.
        self.model_, self.guide_ = model.double().eval(), guide.double()
        self._finish(table, numbers, weights, groups)

    def _rows(
        self,
        table: Table,
        numbers: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        times: np.ndarray | None,
        copies: np.ndarray,
    ) -> tuple[Rows, Iterator[tuple[Rows, Rows]]]:
        """All rows, encoded, and their splits into rows to train on and to hold out."""
        sizes = [len(levels) for levels in self._reader.levels.values()]
        y, work = self._for_training(table, numbers)
        self._features = features = Features(table, sizes, work, groups, times)
        self._pooled, x = features.learn(table, work, weights, copies)
        units = copies if groups is None else groups
        parts = (x, y.squeeze(1) if y.shape[1] == 1 else y, (weights / weights.max()), units)
        rows = Rows(*(_single(part) for part in parts))

        def encoded(train: np.ndarray, held: np.ndarray) -> tuple[Rows, Rows]:
            """Both sides, with effects that are learned from the first."""
            pooled, x = features.learn(
                table.take(train), work[train], weights[train], copies[train]
            )
            new = features(table.take(held), pooled)
            known = rows.take(held)
            if self._horizon is not None and times is not None:
                origin = self._horizon._replace(end=times[train].max())
                new[:, -1] = origin.ahead(times[held])
            # A held-out group is judged as new, and as known from its own other rows.
            views = [known._replace(x=_single(new))]
            if features.nested.any():
                views.append(known)
            return Rows(_single(x), *(part[train] for part in rows[1:])), joined(views)

        return rows, (encoded(*fold) for fold in folds(numbers[:, 0], groups, times, copies))

    def _build(self, rows: Rows, candidate: Candidate) -> Pair:
        numbers = self._features.bounded if candidate.embedded else []
        embedding = Embedding.of(rows.x, numbers)
        # Few rows gain from more components, and from more unlike ones. Many crowd their matrices.
        count = self.num_components or (16 if len(rows.y) < 2000 else 8)
        prior_scale = min(candidate.prior_scale, self._widest_prior)
        return self._pair(rows.x.shape[1], embedding, len(rows.y), prior_scale, count)

    def _pair(
        self, inputs: int, embedding: Embedding | None, rows: int, prior_scale: float, count: int
    ) -> Pair:
        outputs, likelihood, shape = self._head()
        hidden = self.depth * self.width
        scalars = hidden * (self.width + 4 * count + 2 * _LARGEST_BATCH) + inputs * self.width
        require_memory(
            _BYTES_A_SCALAR * scalars,
            "Training the network",
            "Lower width, depth or num_components.",
        )
        sizes = [inputs, *[self.width] * self.depth, outputs]
        net = TableNetwork(sizes, embedding, self._features.num_carried, shape)
        return patched(net, likelihood, rows, prior_scale, count, signs=rows < 3000)

    def save(self, path: Location) -> None:
        """Write the fitted estimator to one file, without pickle, that later releases open."""
        check_is_fitted(self, "model_")
        tensors, header = pack(resolve(self.model_, self.guide_))
        apart = ("model_", "guide_", "_noise")
        state = {name: value for name, value in vars(self).items() if name not in apart}
        state["random_state"] = (
            self.random_state if isinstance(self.random_state, Integral) else None
        )
        layout = self.model_.net.layout, self.model_.num_data, self.guide_.num_components
        described = {"class": self._kind, "state": encode_state(state, tensors), "layout": layout}
        write(path, tensors, header | {"contents": "estimator", "estimator": described})

    @classmethod
    def load(cls, path: Location) -> Self:
        """The estimator that ``save`` wrote, with its options."""
        tensors, header = read(path, "estimator")
        if (described := header["estimator"])["class"] != cls._kind:
            raise ValueError(
                f"{path} holds an {described['class']}. Open it with that class's load."
            )
        loaded = cls.__new__(cls)
        loaded.__dict__.update(decode_state(described["state"], tensors))
        (inputs, embedded), rows, count = described["layout"]
        with seeded(0), torch.inference_mode(False):
            loaded._restore()
            model, guide = loaded._pair(inputs, embedded and Embedding(*embedded), rows, 1.0, count)
            loaded.model_, loaded.guide_ = model.double().eval(), guide.double()
            unpack(path, resolve(model, guide, to_change=True), tensors, header)
        return loaded

    def encode(self, X: Data, y: Data = None) -> tuple[Tensor, ...]:
        """The arguments of ``model_`` for these rows, as for ``predict`` or ``diagnose``."""
        frame = self._as_fitted(X)
        table = self._reader(frame)
        self._reader.warn_if_all_new(table, self._features.nested)
        x = torch.from_numpy(self._features(table, self._pooled))
        if (missing := self._features.scaler.first_missing(table.numbers)).any():
            rows = np.flatnonzero(missing.any(1))
            unknown = slice(-1 - self._features.num_targets, -1)
            x[rows, unknown] = self._variance_over(table.take(rows), missing[rows], x[rows])
        if self._horizon is not None:
            times = self._reader.times(frame, self._horizon.column)
            x[:, -1] = torch.from_numpy(self._horizon.ahead(times))
        if y is None:
            return (x,)
        return x, torch.from_numpy(self._as_numbers(self._targets(X, y))).squeeze(1)

    def _targets(self, X: Data, y: Data, sample_weight: Data = None) -> pd.DataFrame:
        """``y`` with the columns of ``fit``, in their order."""
        check_row_order(X, y=y, sample_weight=sample_weight)
        targets = target_frame(y := from_arrow(y), len(as_frame(X)))
        if self._is_named and isinstance(y, pd.DataFrame):
            targets = in_column_order(targets.set_axis(y.columns, axis=1), self._target_names, "y")
        if targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} columns, but fit had {self.n_outputs_}.")
        return targets

    def _variance_over(self, table: Table, missing: np.ndarray, x: Tensor) -> Tensor:
        """How the outputs for ``x`` vary as the ``missing`` cells take their columns' values."""
        centre, moves = self._outputs(x).mean(0), []
        for values in self._features.scaler.quantiles:
            imputed = table._replace(numbers=np.where(missing, values, table.numbers))
            outputs = self._outputs(torch.from_numpy(self._features(imputed, self._pooled)))
            moves.append(outputs.mean(0) - centre)
        return self._carried_variance(torch.stack(moves))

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
        with on_the_cpu():
            return predict(self.model_, self.guide_, x, batch_size=BATCH_SIZE)

    def _outputs(self, x: Tensor) -> Tensor:
        """[components, rows, outputs]."""
        with on_the_cpu():
            return sample_outputs(self.model_, self.guide_, x, batch_size=BATCH_SIZE)

    def _sample(self, x: Tensor, count: int) -> Tensor:
        """[draws, rows, ...]."""
        return self._predict(x).sample(count)

    def _draws(self, X: Data, n_samples: int, random_state: RandomState) -> np.ndarray:
        """[rows, targets, draws]."""
        (x,) = self.encode(X)
        _require_count("n_samples", n_samples)
        with seeded(self.random_state if random_state is None else random_state), torch.no_grad():
            draws = self._sample(x, n_samples)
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

    def _for_training(self, table: Table, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets as training takes them, and on the scale on which levels' effects add."""
        raise NotImplementedError

    def _head(self) -> tuple[int, Likelihood | LikelihoodName, nn.Module]:
        """The number of the network's outputs, its likelihood, and a layer that shapes them."""
        raise NotImplementedError

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        raise NotImplementedError

    def _carry_over(self, winner: Winner, *, grouped: bool) -> None:
        """Adapt the calibration to the fit that has seen all rows."""

    def _finish(
        self, table: Table, numbers: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
    ) -> None:
        """The last step of ``fit``, on its rows. ``model_`` and ``guide_`` are set."""

    def _restore(self) -> None:
        """Make what ``_head`` needs and a file does not hold."""

    def _carried_variance(self, moves: Tensor) -> Tensor:
        """The variance to carry for each row, from ``moves`` [n, rows, ...] of its outputs."""
        raise NotImplementedError

    def _curves(self, frame: pd.DataFrame) -> Curves:
        raise NotImplementedError


def _are_few(groups: np.ndarray | None) -> bool:
    return groups is not None and len(np.unique(groups)) < _FEW_GROUPS


def _single(values: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.float() if tensor.is_floating_point() else tensor


def _require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}.")
