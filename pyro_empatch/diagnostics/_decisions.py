"""How well uncertainty serves a decision: to abstain, or to flag an input as unfamiliar."""

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from .._data import Data, check_option
from .._predictive import ClassPrediction, Prediction, observed_only, score_prediction

if TYPE_CHECKING:
    import pandas

Part = Literal["uncertainty", "noise", "disagreement"]


def risk_coverage(prediction: Prediction, y: Data, by: Part = "uncertainty") -> "pandas.DataFrame":
    """The ``risk`` and ``coverage`` of answering only where ``by`` is at most each ``threshold``.

    The risk is the error rate for classes, and otherwise the mean squared error.
    """
    import pandas

    check_option("by", by, Part)
    scores = score_prediction(prediction, y)
    is_class = isinstance(prediction, ClassPrediction)
    loss = ~scores["correct"] if is_class else scores["error"].square()
    kept = observed_only({"loss": loss, "doubt": getattr(prediction, by)}, prediction.read(y))
    weights = next((w for name, w in kept.items() if name not in ("loss", "doubt")), None)
    weights = torch.ones_like(kept["doubt"]) if weights is None else weights
    thresholds, group = kept["doubt"].unique(return_inverse=True)  # Ties go together.
    answered, lost = (
        group.bincount(w.double()).cumsum(0) for w in (weights, weights * kept["loss"])
    )
    columns = {
        "threshold": thresholds,
        "coverage": answered / answered[-1],
        "risk": lost / answered,
    }
    return pandas.DataFrame({name: column.numpy() for name, column in columns.items()})


def unfamiliar_auroc(
    familiar: Prediction, unfamiliar: Prediction, by: Part = "uncertainty"
) -> float:
    """The chance that an unfamiliar row has more of ``by`` than a familiar one, on its average."""
    from torchmetrics.functional.classification import binary_auroc

    check_option("by", by, Part)
    known, strange = (_by_row(getattr(each, by)) for each in (familiar, unfamiliar))
    # As ranks: torchmetrics would squash larger numbers by a sigmoid, which makes ties of them.
    ranks = torch.cat([known, strange]).unique(return_inverse=True)[1].double()
    return float(
        binary_auroc(ranks / len(ranks), torch.arange(len(ranks), device="cpu") >= len(known))
    )


def _by_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).nanmean(1).cpu()
