"""Each draw's raw output."""

import torch

from .._data import Data, Seed, map_tensors, seed_from, tensors_in
from .._fits import Draws, Plan, Source, batches_for, resolve
from .._model import LiftedModel, runs_directly
from .._predictive import padded


@torch.no_grad()
def sample_outputs(
    model: LiftedModel,
    guide: Source,
    x: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    seed: Seed = 0,
) -> Data:
    """What the network returns for ``x``, with each tensor as [draws, rows, ...].

    The draws count alike, and no temperature is applied.
    """
    fit = resolve(model, guide)
    if not all(runs_directly(member.model) for member in fit.members):
        raise TypeError("sample_outputs needs a model made by lift, with no hooks of its own.")
    draws, parts = Draws(fit, num_samples, Plan(seed_from(seed), exact=False)), []
    for batch in batches_for(fit, x, batch_size, targets=False).epoch():
        outputs = [s.predictor.output(s, batch.args[0]) for s in draws.stream(batch.args, {})]
        parts.append([torch.stack(own) for own in zip(*map(tensors_in, outputs), strict=True)])
    whole = (
        padded(own, 1) if own[0].dim() > 1 else torch.stack(own, 1)
        for own in zip(*parts, strict=True)
    )
    return map_tensors(lambda _: next(whole), outputs[0])
