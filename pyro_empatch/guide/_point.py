"""The distribution that the guide gives each site."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from torch import Tensor
from torch.distributions import Distribution, register_kl


class Drawn(dist.Delta):
    """A value that has been drawn already, with its log density.

    ``Normal(M, σ)`` would lose the gradient for small σ, since its two ±ε/σ terms cancel only
    after rounding. Here the density has no path to M at all.
    """

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Drawn":
        return super().expand(batch_shape, self._get_checked_instance(Drawn, _instance))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return super().rsample(torch.Size(sample_shape)) if sample_shape else self.v

    def log_prob(self, x: Tensor) -> Tensor:
        return self.log_density.expand(self.batch_shape) if x is self.v else super().log_prob(x)


@register_kl(Drawn, Distribution)
@register_kl(Drawn, dist.Distribution)
def _divergence(q: Drawn, p: Distribution) -> Tensor:
    """Pyro's rule for ``Delta`` drops the density, which ``TraceMeanField_ELBO`` needs."""
    return q.log_density - p.log_prob(q.v)


def log_jacobian(transform: Any, free: Tensor, value: Tensor, event_dim: int) -> Tensor:
    """log |∂value/∂free|, summed over the site's event."""
    terms = transform.log_abs_det_jacobian(free, value)
    return sum_rightmost(terms, event_dim - transform.codomain.event_dim)
