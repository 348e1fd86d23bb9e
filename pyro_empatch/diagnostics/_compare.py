"""``compare``: fits side by side on held-out data."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._data.batches import Shard
from .._data.processes import shared_seed
from ..guide import GuideEnsemble
from ..network import LiftedModel
from ..network._calling import Model
from ..prediction._draws import Draws, members_of
from ..prediction._evaluate import score, summarise
from ..prediction._predict import held_out_batches
from ..prediction._stack import stacking_weights

if TYPE_CHECKING:
    import pandas


def compare(
    fits: Mapping[str, Any],
    data: Any,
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
    pairs = [resolve(fit) for fit in fits.values()]
    seed = shared_seed(Shard())
    sources = [Draws(model, guide, num_samples, seed) for model, guide in pairs]
    lead = next((model for model, _ in pairs if isinstance(model, LiftedModel)), pairs[0][0])
    scores = score(sources, held_out_batches(lead, data, batch_size), site)
    if len({each["log_prob"].shape for each in scores}) > 1:
        raise ValueError(
            "The fits score different numbers of data points, so they cannot be paired."
        )
    log_probs = torch.stack([each["log_prob"] for each in scores]).double()
    differences = log_probs - log_probs[log_probs.sum(1).argmax()]
    root = math.sqrt(log_probs.shape[1])
    rows = [
        {
            "elpd": float(own.sum()),
            "se": float(own.std()) * root,
            "elpd_diff": float(difference.sum()),
            "dse": float(difference.std()) * root,
            **summarise(each),
            "parameters": count_parameters(*pair),
            "weight": float(weight),
        }
        for own, difference, each, pair, weight in zip(
            log_probs, differences, scores, pairs, stacking_weights(log_probs), strict=True
        )
    ]
    return pandas.DataFrame(rows, index=list(fits)).sort_values("elpd", ascending=False)


def resolve(fit: Any) -> tuple[Model, Any]:
    """A fit's model, and its source of draws."""
    if isinstance(fit, tuple):
        return fit
    if isinstance(fit, GuideEnsemble):
        return fit.members[0][0], fit
    model = getattr(getattr(fit, "kernel", fit), "model", None)
    if model is None:
        raise TypeError(f"A {type(fit).__name__} does not know its model. Pass (model, fit).")
    return model, fit


def count_parameters(model: Model, guide: Any) -> int:
    if isinstance(guide, Mapping) or hasattr(guide, "get_samples"):
        samples = guide if isinstance(guide, Mapping) else guide.get_samples()
        return sum(values.numel() for values in samples.values())
    held: set[torch.Tensor] = set()
    for own_model, own_guide in members_of(model, guide):
        if isinstance(own_model, LiftedModel):
            held.update(weight.value for weight in own_model._points)
            held.update(own_model.likelihood.parameters())
        elif isinstance(own_model, nn.Module):
            held.update(own_model.parameters())
        if isinstance(own_guide, nn.Module):
            held.update(own_guide.parameters())
    return sum(parameter.numel() for parameter in held)
