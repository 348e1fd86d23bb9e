"""``predict`` and ``evaluate``, and single draws' outputs and networks."""

import torch
from torch import Tensor, nn

from .._core.processes import (
    GLOBAL_STATE,
    Seed,
    Shard,
    all_gather,
    join_processes,
    seed_from,
    shared_seed,
)
from .._core.targets import padded
from .._core.tensors import Data, map_tensors, require_memory, tensors_in
from .._program.arguments import Model, with_missing_arguments
from .._program.calling import placement_of
from ..network.converting import plain_network
from ..network.lifted import LiftedModel, is_linearised
from ..network.likelihood import Likelihood
from ..network.runner import Runner
from .averaging import concatenate
from .batches import batches_for
from .draws import Draws
from .fit import Source
from .kinds import resolve
from .result import Prediction
from .scores import join_scores, metrics_of
from .scoring import predict_batch, score_all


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
    """The posterior predictive: the average of the distributions of ``num_samples`` draws.

    By default a lifted network's K equally likely components are each drawn once, in at least 5
    draws. A posterior guide has 512, a retrofit 32 of its logits or one exact widening, and
    anything else 30. Every batch meets the same draws. If the guide holds no more distinct networks
    than ``num_samples``, each runs once with its exact weight. Batches of shorter sequences are
    padded with NaN.

    :param guide: any Pyro guide, an ensemble from ``gather``, an ``MCMC`` run, or what ``to_arviz``
        made of one, also as the name of its netCDF file.
    :param x: the inputs, or a ``DataLoader``. A hand-written model gets a tuple as its arguments,
        whole unless ``batch_size`` is given.
    :param keep_draws: keep every draw's class probabilities, for ``interval``.
    :param balanced: use each component in proportion to its weight, rather than independently.
    :param site: the site to predict, if the model has several. It may be a latent or deterministic
        one, such as a mean curve, which has no ``noise``.
    :param seed: a number or a ``torch.Generator``, which decides the draws. By default it is 0, so
        that the same call gives the same answer, or comes from torch's generator if you choose
        ``num_samples``.
    """
    fit = resolve(model, guide)
    fit.require_every_latent()
    seed = _seed(seed, num_samples)
    draws = Draws(fit, num_samples, seed=seed, balanced=balanced, unfamiliarity=True)
    batches = batches_for(fit, x, batch_size, targets=False)
    parts: list[Prediction] = []
    for batch in batches.epoch():
        args = with_missing_arguments(model, batch.args)
        to_keep = 1 if parts else len(batches) or 1
        parts.append(predict_batch(draws, args, site, keep_draws, to_keep)[0])
    head, columns = draws.head(site) or Likelihood(), fit.columns.with_rows_of(x)
    return concatenate(parts, fit.caveat(), columns, head.ignore_index, head.output_axis)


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
    fit.require_every_latent()
    draws = Draws(fit, num_samples, seed=_seed(seed, num_samples, shard))
    batches = batches_for(fit, data, batch_size, shard)

    def metrics(site: str | None) -> dict[str, float]:
        (scores,) = score_all([draws], batches, site)
        # Data that cannot be split have been scored whole by each process.
        shared = all_gather(scores, shard if batches.batched else Shard())
        return metrics_of(join_scores(shared))

    if site is not None or fit.lifted is None or len(fit.heads) == 1:
        return metrics(site)
    by_head = {head: metrics(head) for head in draws.sites(batches.first().args)}
    named = {
        f"{head}/{name}": value
        for head, scored in by_head.items()
        for name, value in scored.items()
    }
    return {"nll": sum(scored["nll"] for scored in by_head.values()), **named}


def _seed(seed: Seed | None, num_samples: int | None, shard: Shard = Shard()) -> int:
    if seed is not None:
        return seed_from(seed)
    return 0 if num_samples is None else shared_seed(shard)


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
    fit.require_direct("sample_outputs")
    draws = Draws(fit, num_samples, seed=seed_from(seed), equal_weights=True)
    parts: list[list[Tensor]] = []
    for batch in (batches := batches_for(fit, x, batch_size, targets=False)).epoch():
        first = next(later := draws.outputs(batch.args))
        size = sum(tensor.nbytes for tensor in tensors_in(first)) * draws.count
        require_memory(
            2 * size * (1 if parts else len(batches) or 1),
            f"The outputs of {draws.count:,} draws",
            "Lower num_samples, or pass fewer rows at a time.",
            draws.place.device,
        )
        outputs = [first, *later]
        parts.append(
            [torch.stack(tensors) for tensors in zip(*map(tensors_in, outputs), strict=True)]
        )
    whole = (
        padded(tensors, 1) if tensors[0].dim() > 1 else torch.stack(tensors, 1)
        for tensors in zip(*parts, strict=True)
    )
    return map_tensors(lambda _: next(whole), outputs[0])


def sample_network(model: LiftedModel, guide: Source, *, component: int | None = None) -> nn.Module:
    """A copy of the lifted network, in evaluation mode, that holds one draw of the weights.

    :param component: take this component at every site, without noise, instead of a random draw.
    """
    fit = resolve(model, guide)
    lifted = [member.lifted for member in fit.members if member.lifted is not None]
    if len(lifted) < len(fit.members):
        raise TypeError("sample_network needs a model made by lift.")
    if component is None and any(map(is_linearised, lifted)):
        raise TypeError(
            "A retrofit's draws of hidden weights act through its linearisation, and would make a "
            "poor network. Use sample_outputs, or retrofit with sites='output'."
        )
    count = 0 if fit.components is None else fit.components.mixture.num_components
    if component is not None and not 0 <= component < count:
        raise ValueError("component must be a number from 0 to K − 1, of an EnsemblePatchGuide.")
    noisy = component is None
    draws = Draws(fit, 1, seed=shared_seed(), equal_weights=True, component=component, noisy=noisy)
    with torch.no_grad(), GLOBAL_STATE:
        sample = next(draws.samples())
        source = lifted[sample.member or 0]
        net = plain_network(source.net, sample.values)
        Runner(source.site_map, net).hold({**sample.values, **sample.statistics})
    return net.eval()
