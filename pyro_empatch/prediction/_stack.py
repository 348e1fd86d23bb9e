"""Stacking (Yao, Vehtari, Simpson and Gelman, 2018): weights that predict held-out data best."""

import torch

from .._data import Data
from .._fits import Draws, Plan, Source, batches_for, resolve, score_each
from .._model import Model
from .._predictive import paired_log_probs, stacking_weights


@torch.no_grad()
def stack(
    model: Model,
    guide: Source,
    data: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> Source:
    """A copy of ``guide`` whose weights maximise the log predictive density of held-out ``data``.

    It weighs the components of a joint ``EnsemblePatchGuide``, or the fits of an ensemble.
    """
    fit = resolve(model, guide)
    sources = [Draws(each, num_samples, Plan(0, component=k)) for each, k in fit.alternatives()]
    scores = score_each(sources, batches_for(fit, data, batch_size), site, only_density=True)
    return fit.reweighted(stacking_weights(paired_log_probs(scores)))
