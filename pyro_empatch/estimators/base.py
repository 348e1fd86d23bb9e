"""What the regressor and the classifier share: their options, their tables and their fit."""

import copy
import warnings
from typing import Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .._core.prediction import Prediction
from .._core.processes import seeded
from .._core.tensors import Data, is_count
from ..network.likelihood import Likelihood
from ..prediction.predicting import predict, sample_outputs
from .columns import Features, as_frame, cleaned, in_column_order, kind_of, target_frame
from .network import network, patched, usual_components
from .rows import Rows, canonical, read_weights
from .search import Candidate, Found, Pair, longest_rung, search

RandomState = int | np.random.RandomState | None
BATCH_SIZE = 4096


class TableEstimator(BaseEstimator):
    def __init__(
        self,
        num_components: int | None = None,
        *,
        width: int = 96,
        depth: int = 3,
        max_steps: int | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.num_components, self.width, self.depth = num_components, width, depth
        self.max_steps, self.random_state = max_steps, random_state

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit the estimator to a table, and return it.

        A row counts as often as its weight. A fit that fails leaves the estimator as it was.
        """
        for name in ("num_components", "width", "depth", "max_steps"):
            value = getattr(self, name)
            if not is_count(value) and not (
                value is None and name in ("num_components", "max_steps")
            ):
                raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}.")
        twin = copy.copy(self)
        with torch.device("cpu"), seeded(check_random_state(self.random_state).randint(2**31)):
            torch.inference_mode(False)(twin._fit)(as_frame(X), y, sample_weight)
        self.__dict__ = dict(vars(twin))
        return self

    def _fit(self, frame: pd.DataFrame, y: Data, sample_weight: Data) -> None:
        targets, weights = target_frame(y, len(frame)), read_weights(sample_weight, len(frame))
        validate_data(self, frame, skip_check_array=True)
        self._names = list(frame)
        self._kinds = [kind_of(column) for _, column in frame.items()]
        self._target_names = list(targets) if isinstance(y, pd.DataFrame) else None
        self.n_outputs_, self._is_flat = targets.shape[1], np.ndim(np.asarray(y)) == 1
        counted = weights > 0
        if counted.sum() < 2:
            raise ValueError("There is only 1 sample to learn from. At least one is held out.")
        frame, numbers = cleaned(frame, self._kinds)[counted], self._read_targets(targets)
        order, weights = canonical(frame, numbers[counted], weights[counted])
        frame, numbers = frame.iloc[order], numbers[counted][order]
        self._features = Features(frame)
        self._measure_targets(numbers)
        x, encoded = self._features(frame).float(), self._as_tensor(numbers)
        encoded = encoded.float() if encoded.is_floating_point() else encoded
        rows = Rows(x, encoded, torch.from_numpy(weights / weights.max()).float())
        most = self.max_steps or longest_rung(len(x))
        with warnings.catch_warnings():  # A batch of skewed targets can look badly scaled.
            warnings.filterwarnings("ignore", "The targets, which lie from")
            found = search(rows, self._build, self._calibrate, most)
        self._carry_over(found)
        (model, guide), self.n_steps_ = found.pair, found.steps
        # In single precision a row's prediction would depend a little on the rest of its batch.
        self.model_, self.guide_ = model.double().eval(), guide.double()

    def _build(self, rows: Rows, candidate: Candidate) -> Pair:
        outputs, likelihood, last = self._head()
        net = network(rows.x, outputs, self.width, self.depth, embedded=candidate.embedded)
        if last is not None:
            net.add_module("shape", last)
        count = self.num_components or usual_components(len(rows.y))
        return patched(net, likelihood, len(rows.y), candidate.prior_scale, count)

    def encode(self, X: Data, y: Data = None) -> tuple[Tensor, ...]:
        """The arguments of ``model_`` for these rows, for ``to_arviz`` and ``diagnose``."""
        check_is_fitted(self, "model_")
        frame = as_frame(X)
        named = hasattr(self, "feature_names_in_") and hasattr(X, "columns")
        if named or (hasattr(X, "columns") and set(frame) == set(self._names)):
            frame = in_column_order(frame, self._names, "X")
        validate_data(self, frame, reset=False, skip_check_array=True)
        x = self._features(cleaned(frame.set_axis(self._names, axis=1), self._kinds))
        if y is None:
            return (x,)
        targets = target_frame(y, len(x))
        if self._target_names is not None and isinstance(y, pd.DataFrame):
            targets = in_column_order(y, self._target_names, "y")
        if targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} columns, but fit had {self.n_outputs_}.")
        return x, self._as_tensor(self._as_numbers(targets))

    def _predict(self, x: Tensor) -> Prediction:
        return predict(self.model_, self.guide_, x, batch_size=BATCH_SIZE)

    def _draws(self, X: Data, n_samples: int, random_state: RandomState) -> Tensor:
        """[rows, targets, draws], in the model's units. Each draw takes one component."""
        (x,) = self.encode(X)
        if not is_count(n_samples):
            raise ValueError(f"n_samples must be a whole number, at least 1, not {n_samples!r}.")
        state = check_random_state(self.random_state if random_state is None else random_state)
        with seeded(state.randint(2**31)), torch.no_grad():
            outputs = sample_outputs(self.model_, self.guide_, x, batch_size=BATCH_SIZE)
            counts = torch.randint(len(outputs), (n_samples,)).bincount(minlength=len(outputs))
            pairs = zip(outputs, counts.tolist(), strict=True)
            draws = torch.cat(
                [self.model_.likelihood(output).sample((n,)) for output, n in pairs if n]
            )
            draws = draws[torch.randperm(n_samples)]
        return draws.movedim(0, -1).reshape(len(x), self.n_outputs_, n_samples)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """``values`` [rows, targets, ...] without the targets' dimension, if y had none."""
        return values[:, 0] if self._is_flat else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, targets: pd.DataFrame) -> np.ndarray:
        """The training targets as numbers [rows, targets]."""
        return self._as_numbers(targets)

    def _as_numbers(self, targets: pd.DataFrame) -> np.ndarray:
        raise NotImplementedError

    def _measure_targets(self, numbers: np.ndarray) -> None:
        """Learn their units."""

    def _as_tensor(self, numbers: np.ndarray) -> Tensor:
        """The targets as the model takes them."""
        return torch.from_numpy(numbers).squeeze(1)

    def _head(self) -> tuple[int, Likelihood, nn.Module | None]:
        """The number of the network's outputs, its likelihood, and any layer that shapes them."""
        raise NotImplementedError

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        raise NotImplementedError

    def _carry_over(self, found: Found) -> None:
        """Adapt the calibration to the fit that has seen all rows."""
