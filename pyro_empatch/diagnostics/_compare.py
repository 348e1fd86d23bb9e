"""``compare``: fits side by side on held-out data."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from .._data import Data
from .._fits import Draws, Plan, Source, batches_for, resolve, score_each
from .._model import Model
from .._predictive import paired_log_probs, stacking_weights, summarise

if TYPE_CHECKING:
    import pandas


@torch.no_grad()
def compare(
    fits: Mapping[str, Source | tuple[Model, Source]],
    data: Data,
    *,
    num_samples: int = 200,
    batch_size: int | None = None,
    site: str | None = None,
) -> "pandas.DataFrame":
    """Rank fits by their log predictive density on held-out ``data``, best first.

    Each fit is a guide, an ensemble, a finished ``MCMC``, or a pair of a model and one of these
    or a mapping of samples. The columns are ``elpd`` (summed over the data) with its ``se``;
    ``elpd_diff`` from the best, with the standard error ``dse`` of the paired difference;
    ``evaluate``'s metrics; the count of learned ``parameters`` (of stored numbers, for samples);
    and the stacking ``weight``, which is fitted to these same data.
    """
    import pandas

    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("compare needs a mapping from names to fits, as in {'ours': guide}.")
    own_fits = [resolve(*(fit if isinstance(fit, tuple) else (None, fit))) for fit in fits.values()]
    plan, lead = Plan(0), next((fit for fit in own_fits if fit.lifted), own_fits[0])
    sources = [Draws(fit, num_samples, plan) for fit in own_fits]
    scores = score_each(sources, batches_for(lead, data, batch_size), site)
    log_probs = paired_log_probs(scores)
    differences = log_probs - log_probs[log_probs.sum(1).argmax()]
    root = math.sqrt(log_probs.shape[1])
    rows = [
        {
            "elpd": float(own.sum()),
            "se": float(own.std()) * root,
            "elpd_diff": float(difference.sum()),
            "dse": float(difference.std()) * root,
            **summarise(each),
            "parameters": sum(tensor.numel() for tensor in fit.learned()),
            "weight": float(weight),
        }
        for own, difference, each, fit, weight in zip(
            log_probs, differences, scores, own_fits, stacking_weights(log_probs), strict=True
        )
    ]
    return pandas.DataFrame(rows, index=list(fits)).sort_values("elpd", ascending=False)
