"""Stacking (Yao, Vehtari, Simpson and Gelman, 2018): weights that predict held-out data best."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._data.batches import Shard
from .._data.processes import shared_seed
from .._family.mixture import Mixture
from ..guide import EnsemblePatchGuide, GuideEnsemble, gather
from ..network._calling import Model
from ._draws import Draws
from ._evaluate import score
from ._predict import held_out_batches


def stack(
    model: Model,
    guide: Any,
    data: Any,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> Any:
    """A copy of ``guide`` whose weights maximise the log predictive density of held-out ``data``.

    It weighs the components of a joint ``EnsemblePatchGuide``, or the fits of an ensemble.
    """
    seed = shared_seed(Shard())
    if isinstance(guide, GuideEnsemble):
        sources = [Draws(*member, num_samples, seed) for member in guide.members]
    elif isinstance(guide, EnsemblePatchGuide) and (
        guide.coupling == "joint" or guide._num_slots == 1
    ):
        components = range(guide.num_components)
        sources = [Draws(model, guide, num_samples, seed, component=k) for k in components]
    else:
        raise ValueError(
            "stack weighs whole networks, so it needs a guide with coupling='joint', "
            "or an ensemble of fits from gather."
        )
    scores = score(sources, held_out_batches(model, data, batch_size), site)
    weights = stacking_weights(torch.stack([each["log_prob"] for each in scores]))
    if isinstance(guide, GuideEnsemble):
        return gather(guide.members, weights=weights)
    stacked = copy.deepcopy(guide, {id(guide.model): guide.model})
    stacked._mixture = Mixture(guide.num_components, weights, guide.sigma)
    return stacked


def stacking_weights(log_probs: Tensor, tolerance: float = 1e-6) -> Tensor:
    """argmax_w mean_i log Σ_k w_k p_ki for ``log_probs`` [K, N], by expectation-maximisation."""
    densities = (log_probs.double() - log_probs.amax(0)).exp().nan_to_num(1.0)
    weights = torch.full((len(densities),), 1 / len(densities), dtype=torch.float64)
    for _ in range(20_000):
        gradient = (densities / (weights @ densities)).mean(1)
        weights = weights * gradient
        if gradient.max() - 1 < tolerance:  # This bounds the distance from the optimum.
            break
    return weights / weights.sum()
