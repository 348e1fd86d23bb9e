"""``predict`` and ``evaluate``."""

import torch

from .._data import Data, Shard, from_each_process, join_processes, shared_seed
from .._fits import Draws, Plan, Source, batches_for, resolve, score_each
from .._model import Model, placement_of, with_missing_arguments
from .._predictive import Prediction, concatenate, join_scores, summarise


@torch.no_grad()
def predict(
    model: Model,
    guide: Source,
    x: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    keep_draws: bool = False,
    balanced: bool = True,
    site: str | None = None,
) -> Prediction:
    """Average the predictive distributions of ``num_samples`` draws (30 by default).

    A posterior guide has 512 by default. Every batch meets the same draws. If the guide holds no
    more distinct networks than ``num_samples``, each runs once with its exact weight.

    :param guide: any Pyro guide, an ensemble from ``gather``, or an ``MCMC`` run.
    :param x: the inputs, or a ``DataLoader``. A hand-written model gets a tuple as its arguments,
        whole unless ``batch_size`` is given.
    :param keep_draws: keep every draw's class probabilities, for ``interval``.
    :param balanced: use each component in proportion to its weight, rather than independently.
    :param site: the site to predict, if a hand-written model has several.
    """
    fit = resolve(model, guide)
    draws = Draws(fit, num_samples, Plan(shared_seed(), balanced=balanced))
    batches = batches_for(fit, x, batch_size, targets=False).epoch()
    inputs = (with_missing_arguments(model, batch.args) for batch in batches)
    return concatenate([draws.predict(args, site, keep_draws)[0] for args in inputs], fit.caveat())


@torch.no_grad()
def evaluate(
    model: Model,
    guide: Source,
    data: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
    distributed: bool = True,
) -> dict[str, float]:
    """Score the prediction that ``predict`` would make, a batch at a time.

    Returns ``nll`` per datum; for classes also ``accuracy``, ``ece`` (top label, 15 bins) and
    ``brier``; otherwise also ``rmse`` and the ``coverage`` of the central 90% interval.

    :param distributed: under ``torchrun``, share the data between the processes, which must all
        make this call. Each example counts once, and every process gets the result.
    """
    fit, shard = resolve(model, guide), join_processes(distributed, placement_of(model).device)
    draws = Draws(fit, num_samples, Plan(shared_seed(shard)))
    batches = batches_for(fit, data, batch_size, shard)
    (scores,) = score_each([draws], batches, site)
    # Data that cannot be split have been scored whole by each process.
    return summarise(join_scores(from_each_process(scores, shard if batches.batched else Shard())))
