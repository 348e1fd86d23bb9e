"""Fits side by side on held-out data, and how well their uncertainty serves a decision."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from .._core.tensors import Data, check_option
from .._program.arguments import Model
from ..prediction.batches import batches_for, whole_data
from ..prediction.draws import Draws
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..prediction.result import ClassPrediction, Prediction
from ..prediction.scores import metrics_of, observed_only, paired_log_probs
from ..prediction.scoring import score_all
from ..prediction.stacking import stacking_weights
from ..sampling.proposal import Proposal
from .report import report_on
from .verdict import Reference, check_posterior

if TYPE_CHECKING:
    import pandas

Ranking = Literal["elpd", "shift"]
Uncertainty = Literal["uncertainty", "noise", "disagreement", "unfamiliarity"]


@torch.no_grad()
def compare(
    fits: Mapping[str, Source | tuple[Model, Source]],
    data: Data,
    *,
    by: Ranking = "elpd",
    num_samples: int = 200,
    batch_size: int | None = None,
    site: str | None = None,
) -> "pandas.DataFrame":
    """Rank named ``fits`` by their log predictive density on held-out ``data``, best first.

    Each fit is a guide, an ensemble, a finished ``MCMC``, or a pair of a model and one of these
    or a mapping of samples. The columns are ``elpd`` (summed over the data) with its ``se``;
    ``elpd_diff`` from the best, with the standard error ``dse`` of the paired difference;
    ``evaluate``'s metrics; the count of learned ``parameters`` (of stored numbers, for samples);
    and the stacking ``weight``, which is fitted to these same data.

    :param by: with ``"shift"``, rank guides of one model by how far they are from its posterior, as
        ``diagnose`` measures that. ``data`` are then those of the fits. The columns are the worst
        scalar's ``shift``, that ``parameter``, the worst ``centre`` and ``width``, the
        ``mean_shift``, ``pareto_k`` and the ``verdict``.
    """
    import pandas

    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("compare needs a mapping from names to fits, as in {'ours': guide}.")
    check_option("by", by, Ranking)
    resolved = [resolve(*(fit if isinstance(fit, tuple) else (None, fit))) for fit in fits.values()]
    if by == "shift":
        rows = _distances_from_the_posterior(resolved, data, batch_size)
        return pandas.DataFrame(rows, index=list(fits)).sort_values("shift")
    lead = next((fit for fit in resolved if fit.lifted), resolved[0])
    sources = [Draws(fit, num_samples) for fit in resolved]
    scores = score_all(sources, batches_for(lead, data, batch_size), site)
    log_probs = paired_log_probs(scores)
    differences = log_probs - log_probs[log_probs.sum(1).argmax()]
    root = math.sqrt(log_probs.shape[1])
    rows = [
        {
            "elpd": float(terms.sum()),
            "se": float(terms.std()) * root,
            "elpd_diff": float(difference.sum()),
            "dse": float(difference.std()) * root,
            **metrics_of(fit_scores),
            "parameters": sum(tensor.numel() for tensor in fit.learned()),
            "weight": float(weight),
        }
        for terms, difference, fit_scores, fit, weight in zip(
            log_probs, differences, scores, resolved, stacking_weights(log_probs), strict=True
        )
    ]
    return pandas.DataFrame(rows, index=list(fits)).sort_values("elpd", ascending=False)


def _distances_from_the_posterior(
    fits: Sequence[Fit], data: Data, batch_size: int | None
) -> list[dict[str, object]]:
    """Each fit's row. Fits of one density share one run of chains."""
    rows: list[dict[str, object]] = []
    references: dict[object, Reference | None] = {}
    for fit in fits:
        proposal = Proposal(fit, whole_data(fit, data, batch_size))
        # A fit may have values of its own for the model's point parameters.
        density = fit.model, *map(id, fit.record.params.values.values()), *proposal.components.sites
        check = check_posterior(proposal, None, references.get(density))
        references[density], report = check.reference, report_on(check)
        table = report.parameters
        assert table is not None
        rows.append(
            {
                "shift": report.shift,
                "parameter": table["shift"].idxmax(),
                "centre": max(table["centre"], key=abs),
                "width": max(
                    table["width"], key=lambda ratio: max(ratio, 1 / ratio) if ratio else math.inf
                ),
                "mean_shift": table["shift"].mean(),
                "pareto_k": report.pareto_k,
                "verdict": report.verdict,
            }
        )
    return rows


def risk_coverage(
    prediction: Prediction, y: Data, by: Uncertainty = "uncertainty"
) -> "pandas.DataFrame":
    """The ``risk`` and ``coverage`` of answering only where ``by`` is at most each ``threshold``.

    The risk is the error rate for classes, and otherwise the mean squared error.

    :param by: ``"uncertainty"``, ``"noise"``, ``"disagreement"`` or ``"unfamiliarity"``.
    """
    import pandas

    check_option("by", by, Uncertainty)
    scores = prediction.scores(y)
    is_class = isinstance(prediction, ClassPrediction)
    loss = ~scores["correct"] if is_class else scores["error"].square()
    kept = observed_only({"loss": loss, "uncertainty": getattr(prediction, by)}, prediction.read(y))
    weights = next((w for name, w in kept.items() if name not in ("loss", "uncertainty")), None)
    weights = torch.ones_like(kept["uncertainty"]) if weights is None else weights
    thresholds, group = kept["uncertainty"].unique(return_inverse=True)  # Ties go together.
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
    familiar: Prediction, unfamiliar: Prediction, by: Uncertainty = "uncertainty"
) -> float:
    """The AUROC of out-of-distribution detection by the score ``by``, as in ``risk_coverage``.

    That is the chance that a row of the ``unfamiliar`` prediction scores higher than one of the
    ``familiar`` prediction. A row with several outputs has their mean.
    """
    check_option("by", by, Uncertainty)
    return auroc(*(_by_row(getattr(prediction, by)) for prediction in (familiar, unfamiliar)))


def auroc(lower: Tensor, higher: Tensor) -> float:
    """The chance that one of ``higher`` exceeds one of ``lower``, with half for a tie."""
    from scipy.stats import mannwhitneyu

    wins = mannwhitneyu(
        *(scores.double().numpy() for scores in (higher, lower)), method="asymptotic"
    )
    return float(wins.statistic) / (len(lower) * len(higher))


def _by_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).nanmean(1).cpu()
