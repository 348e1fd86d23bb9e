"""Stacking: the weights of a mixture that predict held-out rows best (Yao and others, 2018)."""

import numpy as np
import torch
from torch import Tensor

from .._core.tensors import Data
from .._program.arguments import Model
from .batches import batches_for
from .draws import Draws
from .fit import Source
from .kinds import resolve
from .scores import paired_log_probs
from .scoring import score_all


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
    rivals = [Draws(member, num_samples, component=k) for member, k in fit.alternatives()]
    scores = score_all(rivals, batches_for(fit, data, batch_size), site, only_density=True)
    return fit.reweighted(stacking_weights(paired_log_probs(scores)))


def stacking_weights(log_probs: Tensor) -> Tensor:
    """argmax_w mean_i log Σ_k w_k p_ki for ``log_probs`` [K, N].

    Subtracting Σw frees the weights to be any positive numbers: they sum to 1 at the optimum.
    """
    from scipy.optimize import minimize

    densities = (log_probs.double() - log_probs.amax(0)).exp().nan_to_num(1.0)

    def loss(given: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(given)
        mixed = (weights @ densities).clamp_min(1e-100)
        gradient = 1 - densities @ mixed.reciprocal() / len(mixed)
        return float(weights.sum() - mixed.log().mean()), gradient.numpy()

    count, options = len(densities), {"ftol": 1e-14, "gtol": 1e-7}
    bounds = [(1e-12, None)] * count
    best = minimize(loss, [1 / count] * count, jac=True, bounds=bounds, options=options)
    return torch.from_numpy(best.x / best.x.sum())
