"""What one draw predicts, as tensors alone, by operations that a tracer can record."""

from typing import NamedTuple

import pyro
import torch
from torch import Tensor
from torch.distributions import Bernoulli, StudentT

from .._data import GLOBAL_STATE, Data
from .._foreign import buffer_table, has_hooks, parameter_table
from .._predictive import class_log_probs, unwrap
from .kinds import Categorical, Normal
from .likelihood import Likelihood


class Moments(NamedTuple):
    """Without a ``variance``, ``mean`` holds probabilities, with the classes last."""

    mean: Tensor
    variance: Tensor | None = None
    is_binary: bool = False


def moments_of(likelihood: Likelihood, output: Data, site: str) -> Moments:
    """The two commonest likelihoods make no distribution, which would cost an MLP's whole pass."""
    if type(likelihood) in (Categorical, Normal) and not has_hooks(likelihood):
        own, temperature = likelihood.tensor_of(output), buffer_table(likelihood)["temperature"]
        if type(likelihood) is Normal and own.shape[1:] == (1,) and temperature.dim() == 0:
            mean, scale = own[:, 0], parameter_table(likelihood)["log_scale"].exp() * temperature
            if len(scale) == 1:
                return Moments(mean, (scale * scale).expand_as(mean))
        if type(likelihood) is Categorical and not likelihood.takes_probabilities:
            own = own if own.dim() == 2 else own.movedim(likelihood.class_dim, -1)
            return Moments((own / temperature).softmax(-1))
    head, output, *_ = likelihood.parts(likelihood.tensor_of(output), None)[site]
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        with GLOBAL_STATE, pyro.validation_enabled(False):  # It would read the values.
            base = unwrap(head(output))
    else:
        base = unwrap(head(output))
    if (log_probs := class_log_probs(base)) is not None:
        return Moments(log_probs.exp(), None, isinstance(base, Bernoulli))
    if isinstance(base, StudentT):  # Torch's own moments have shapes that depend on the values.
        return Moments(base.loc, base.scale.square() * base.df / (base.df - 2).clamp_min(0))
    return Moments(base.mean, base.variance)
