"""``EnsemblePatchClassifier``."""

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from torch import Tensor, nn

from .._core.tensors import Data
from ..network.likelihoods import Categorical
from ..prediction.calibration import calibrate
from ..prediction.predicting import evaluate
from .base import BATCH_SIZE, RandomState, TableEstimator
from .rows import Rows
from .search import Pair


class EnsemblePatchClassifier(ClassifierMixin, TableEstimator):
    """A patched network for a table, which stops and calibrates by itself.

    Its options and attributes are ``EnsemblePatchRegressor``'s. With several targets, ``classes_``
    and the probabilities are lists, as in scikit-learn's forests.
    """

    def predict(self, X: Data) -> np.ndarray:
        return self._labels(np.stack([each.argmax(1) for each in self._probabilities(X)], 1))

    def predict_proba(self, X: Data) -> np.ndarray | list[np.ndarray]:
        each = self._probabilities(X)
        return each if len(each) > 1 else each[0]

    def predict_log_proba(self, X: Data) -> np.ndarray | list[np.ndarray]:
        each = [np.log(probabilities) for probabilities in self._probabilities(X)]
        return each if len(each) > 1 else each[0]

    def log_prob(self, X: Data, y: Data) -> np.ndarray:
        """The log probability of each row's label, summed over its targets."""
        x, labels = self.encode(X, y)
        return self._predict(x).log_prob(labels).reshape(len(x), -1).sum(1).numpy()

    def sample(self, X: Data, n_samples: int = 1, random_state: RandomState = None) -> np.ndarray:
        """New labels, as [rows, n_samples]."""
        return self._labels(self._draws(X, n_samples, random_state).numpy())

    def _probabilities(self, X: Data) -> list[np.ndarray]:
        mean = self._predict(*self.encode(X)).mean.numpy()
        mean = mean.reshape(len(mean), self.n_outputs_, -1)
        return [mean[:, i, : len(classes)] for i, classes in enumerate(self._classes)]

    def _labels(self, codes: np.ndarray) -> np.ndarray:
        each = [values[codes[:, i]] for i, values in enumerate(self._classes)]
        kinds = {values.dtype.kind for values in each}
        return (
            each[0]
            if len(each) == 1
            else np.stack(each, 1, dtype=object if len(kinds) > 1 else None)
        )

    def _read_targets(self, targets: pd.DataFrame) -> np.ndarray:
        self._classes = [_classes_of(column) for _, column in targets.items()]
        self.classes_ = self._classes if len(self._classes) > 1 else self._classes[0]
        return self._as_numbers(targets)

    def _as_numbers(self, targets: pd.DataFrame) -> np.ndarray:
        each = []
        for (name, column), classes in zip(targets.items(), self._classes, strict=True):
            each.append(codes := pd.Index(classes).get_indexer(np.asarray(column)))
            if (codes < 0).any():
                raise ValueError(
                    f"The target {name!r} has the label {column.iloc[codes.argmin()]!r}, which "
                    f"fit never saw. The classes are {classes.tolist()[:10]}."
                )
        return np.column_stack(each).astype(np.int64)

    def _head(self) -> tuple[int, Categorical, nn.Module | None]:
        counts = [len(classes) for classes in self._classes]
        last = None if len(counts) == 1 else _ByTarget(counts)
        return len(counts) * max(counts), Categorical(-1), last

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        calibrate(*pair, held.data, batch_size=BATCH_SIZE)
        return evaluate(*pair, held.data, batch_size=BATCH_SIZE, distributed=False)["nll"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _classes_of(column: pd.Series) -> np.ndarray:
    labels = np.asarray(column)
    if labels.dtype == object and len({type(each) for each in pd.unique(labels)} - {np.str_, str}):
        raise ValueError(f"Unknown label type: the target {column.name!r} mixes kinds of label.")
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise ValueError(f"The target {column.name!r} holds infinity, which is no label.")
    if type_of_target(classes := np.unique(labels)[:20]) == "continuous":
        raise ValueError(
            f"Unknown label type: the target {column.name!r} is continuous. Use "
            "EnsemblePatchRegressor, or give the labels as text."
        )
    if len(classes) < 2:
        raise ValueError(f"The target {column.name!r} has only one class, {classes[0]!r}.")
    return np.unique(labels)


class _ByTarget(nn.Module):
    """Logits as [rows, targets, classes], ruling out the classes that a target does not have."""

    absent: Tensor

    def __init__(self, counts: list[int]) -> None:
        super().__init__()
        self.register_buffer("absent", torch.arange(max(counts)) >= torch.tensor(counts)[:, None])

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.absent.shape).masked_fill(self.absent, -1e9)
