"""``predict`` and ``evaluate``."""

import torch

from .._data import Data, Seed, Shard, from_each_process, join_processes, seed_from, shared_seed
from .._fits import Draws, Plan, Source, batches_for, resolve, score_each
from .._model import Model, placement_of, with_missing_arguments
from .._predictive import IGNORED, Prediction, concatenate, join_scores, summarise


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
    seed: Seed | None = None,
) -> Prediction:
    """Average the predictive distributions of ``num_samples`` draws.

    By default a lifted network's K equally likely components are each drawn once, in at least 5
    draws. A posterior guide has 512, and anything else 30. Every batch meets the same draws. If the
    guide holds no more distinct networks than ``num_samples``, each runs once with its exact
    weight. Batches of shorter sequences are padded with NaN.

    :param guide: any Pyro guide, an ensemble from ``gather``, or an ``MCMC`` run.
    :param x: the inputs, or a ``DataLoader``. A hand-written model gets a tuple as its arguments,
        whole unless ``batch_size`` is given.
    :param keep_draws: keep every draw's class probabilities, for ``interval``.
    :param balanced: use each component in proportion to its weight, rather than independently.
    :param site: the site to predict, if the model has several.
    :param seed: a number or a ``torch.Generator``, which decides the draws. By default it is 0, so
        that the same call gives the same answer, or comes from torch's generator if you choose
        ``num_samples``.
    """
    fit = resolve(model, guide)
    draws = Draws(fit, num_samples, Plan(_seed(seed, num_samples), balanced=balanced))
    batches = batches_for(fit, x, batch_size, targets=False).epoch()
    inputs = (with_missing_arguments(model, batch.args) for batch in batches)
    parts, head = [draws.predict(args, site, keep_draws)[0] for args in inputs], draws.head(site)
    return concatenate(
        parts, fit.caveat(), fit.columns, IGNORED if head is None else head.ignore_index
    )


@torch.no_grad()
def evaluate(
    model: Model,
    guide: Source,
    data: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
    seed: Seed | None = None,
    distributed: bool = True,
) -> dict[str, float]:
    """Score the prediction that ``predict`` would make, a batch at a time.

    Returns ``nll`` per datum; for classes also ``accuracy``, ``ece`` (top label, 15 bins) and
    ``brier``; otherwise also ``rmse`` and the ``coverage`` of the central 90% interval. Missing
    targets are left out. With several heads and no ``site``, the keys are as in ``"head/nll"``, and
    ``nll`` is the heads' sum.

    :param distributed: under ``torchrun``, share the data between the processes, which must all
        make this call. Each example counts once, and every process gets the result.
    """
    fit, shard = resolve(model, guide), join_processes(distributed, placement_of(model).device)
    draws = Draws(fit, num_samples, Plan(_seed(seed, num_samples, shard)))
    batches = batches_for(fit, data, batch_size, shard)

    def metrics(site: str | None) -> dict[str, float]:
        (scores,) = score_each([draws], batches, site)
        # Data that cannot be split have been scored whole by each process.
        shared = from_each_process(scores, shard if batches.batched else Shard())
        return summarise(join_scores(shared))

    if site is not None or fit.lifted is None or len(fit.lifted.likelihood.heads()) == 1:
        return metrics(site)
    each = {head: metrics(head) for head in draws.sites(batches.first().args)}
    named = {f"{head}/{name}": value for head, own in each.items() for name, value in own.items()}
    return {"nll": sum(own["nll"] for own in each.values()), **named}


def _seed(seed: Seed | None, num_samples: int | None, shard: Shard = Shard()) -> int:
    if seed is not None:
        return seed_from(seed)
    return 0 if num_samples is None else shared_seed(shard)
