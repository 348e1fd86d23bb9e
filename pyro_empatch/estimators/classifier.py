"""``EnsemblePatchClassifier``."""

from typing import cast

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.distributions import Categorical

from .. import evaluate
from .._core.tensors import Data
from ..network.describing import LikelihoodName
from ..prediction import calibrate
from .base import BATCH_SIZE, TableEstimator
from .columns import UNSEEN
from .plots import Curves
from .rows import Rows
from .search import Pair
from .seeding import RandomState
from .table import Table

_MOST_POOLED, _MOST_HIDDEN, _UNSEEN_FACTORS = 10, 1000, (1.5, 4.0, 10.0, 25.0, 60.0)


class EnsemblePatchClassifier(ClassifierMixin, TableEstimator):
    """A patched network for a table, which stops and calibrates by itself.

    ``num_components``, ``validation``, ``time``, ``width``, ``depth``, ``max_steps`` and the
    attributes are as in ``EnsemblePatchRegressor``. With several targets, ``classes_`` and the
    probabilities are lists, as in scikit-learn's forests.
    """

    _kind = "EnsemblePatchClassifier"
    _widest_prior = 1.0  # A label says less than a number, and is sooner learned by heart.

    def predict(self, X: Data) -> np.ndarray:
        """Each row's most probable label."""
        return self._labels(
            np.stack([probabilities.argmax(1) for probabilities in self._probabilities(X)], 1)
        )

    def predict_proba(self, X: Data) -> np.ndarray | list[np.ndarray]:
        """The calibrated probabilities, as [rows, classes] in the order of ``classes_``."""
        by_target = self._probabilities(X)
        return by_target if len(by_target) > 1 else by_target[0]

    def predict_log_proba(self, X: Data) -> np.ndarray | list[np.ndarray]:
        """The logarithms of ``predict_proba``."""
        by_target = [np.log(probabilities) for probabilities in self._probabilities(X)]
        return by_target if len(by_target) > 1 else by_target[0]

    def log_prob(self, X: Data, y: Data) -> np.ndarray:
        """The log probability of each row's label, summed over its targets."""
        x, labels = self.encode(X, y)
        return self._predict(x).log_prob(labels).reshape(len(x), -1).sum(1).numpy()

    def sample(self, X: Data, n_samples: int = 1, random_state: RandomState = None) -> np.ndarray:
        """``n_samples`` new labels for each row, as [rows, n_samples]."""
        return self._labels(self._draws(X, n_samples, random_state))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """The accuracy, with targets matched as in ``fit``."""
        check_is_fitted(self, "model_")
        return super().score(X, self._targets(X, y, sample_weight).squeeze(axis=1), sample_weight)

    def _probabilities(self, X: Data) -> list[np.ndarray]:
        mean = self._predict(*self.encode(X)).mean.numpy()
        mean = mean.reshape(len(mean), self.n_outputs_, -1)
        return [mean[:, i, : len(classes)] for i, classes in enumerate(self._classes)]

    def _labels(self, codes: np.ndarray) -> np.ndarray:
        by_target = [values[codes[:, i]] for i, values in enumerate(self._classes)]
        kinds = {values.dtype.kind for values in by_target}
        return (
            by_target[0]
            if len(by_target) == 1
            else np.stack(by_target, 1, dtype=object if len(kinds) > 1 else None)
        )

    def _read_targets(self, targets: pd.DataFrame) -> np.ndarray:
        self._classes = [_classes_of(column) for _, column in targets.items()]
        self.classes_ = self._classes if len(self._classes) > 1 else self._classes[0]
        return self._as_numbers(targets)

    def _as_numbers(self, targets: pd.DataFrame) -> np.ndarray:
        by_target = []
        for (name, column), classes in zip(targets.items(), self._classes, strict=True):
            by_target.append(codes := pd.Index(classes).get_indexer(np.asarray(column)))
            if (codes < 0).any():
                raise ValueError(
                    f"The target {name!r} has the label {column.iloc[codes.argmin()]!r}, which "
                    f"fit never saw. The classes are {classes.tolist()[:10]}."
                )
        return np.column_stack(by_target).astype(np.int64)

    def _for_training(self, table: Table, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Levels get an effect on each of the commonest classes, or on one of two."""
        by_target = []
        for labels in numbers.T:
            commonest = np.argsort(-np.bincount(labels), kind="stable")
            by_target.append(
                labels[:, None] == commonest[: 1 if len(commonest) == 2 else _MOST_POOLED]
            )
        return numbers, 2.0 * np.column_stack(by_target)

    def _head(self) -> tuple[int, LikelihoodName, nn.Module]:
        counts = [len(classes) for classes in self._classes]
        return len(counts) * max(counts), "categorical", _Logits(counts)

    def _finish(
        self, table: Table, numbers: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
    ) -> None:
        """Set the factor on an unseen level's variance, by hiding those of the main column."""
        if not table.codes.shape[1]:
            return
        some = torch.randperm(len(numbers))[:_MOST_HIDDEN].numpy()
        table, factor = table.take(some), self.model_.net.get_buffer("shape.doubt")
        variances = [column.variance.mean() for column in self._pooled[: table.codes.shape[1]]]
        table.codes[:, np.argmax(variances)] = UNSEEN
        x, y = map(torch.from_numpy, (self._features(table, self._pooled), numbers[some]))

        def log_likelihood(doubt: float) -> float:
            factor.fill_(doubt)
            return float(self._predict(x).log_prob(y.squeeze(1)).mean())

        factor.fill_(max(_UNSEEN_FACTORS, key=log_likelihood))

    def _carried_variance(self, moves: Tensor) -> Tensor:
        """That of the difference between two logits."""
        return 2 * moves.var(-1).mean(0).reshape(moves.shape[1], -1).mean(1, keepdim=True)

    def _curves(self, frame: pd.DataFrame) -> Curves:
        outputs = self._outputs(*self.encode(frame))
        with torch.no_grad():
            calibrated = cast(Categorical, self.model_.likelihood.base(outputs)).probs
        probabilities = calibrated.reshape(*outputs.shape[:2], self.n_outputs_, -1).numpy()
        means = [probabilities[:, :, i, : len(classes)] for i, classes in enumerate(self._classes)]
        pairs = zip(self._target_names, self._classes, strict=True)
        names = [f"P({name} = {label})" for name, classes in pairs for label in classes]
        return Curves(names, np.concatenate(means, -1), None)

    def _calibrate(self, pair: Pair, held: Rows) -> float:
        calibrate(*pair, held.data, batch_size=BATCH_SIZE)
        return evaluate(*pair, held.data, batch_size=BATCH_SIZE, distributed=False)["nll"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _classes_of(column: pd.Series) -> np.ndarray:
    labels = np.asarray(column)
    if labels.dtype == object and len(
        {type(label) for label in pd.unique(labels)} - {np.str_, str}
    ):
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


class _Logits(nn.Module):
    """Logits as [rows, classes], or as [rows, targets, classes] with absent classes ruled out.

    The variances v of unseen levels, and w of missing numbers, divide them by
    √(1 + doubt · v + πw/8), which is MacKay's (1992) approximation of their average.
    """

    absent: Tensor
    doubt: Tensor

    def __init__(self, counts: list[int]) -> None:
        super().__init__()
        self.register_buffer("doubt", torch.tensor(_UNSEEN_FACTORS[0]))
        self.register_buffer("absent", torch.arange(max(counts)) >= torch.tensor(counts)[:, None])

    def forward(self, x: Tensor) -> Tensor:
        count = self.absent.numel()
        unseen, missing = (part.mean(1, keepdim=True) for part in x[:, count + 1 : -1].chunk(2, 1))
        logits = (x[:, :count] / (1 + self.doubt * unseen + np.pi / 8 * missing).sqrt()).unflatten(
            1, self.absent.shape
        )
        return logits.masked_fill(self.absent, -1e9).squeeze(1)
