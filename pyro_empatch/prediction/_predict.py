"""``predict``, and the stream of batches that it shares with everything that scores."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._data.batches import Arguments, Batches, Shard, is_stream, open_batches
from .._data.processes import shared_seed
from ..network import LiftedModel
from ..network._calling import Model, placement_of, with_targets, without_targets
from ..network._likelihoods import Custom
from ._draws import Draws
from ._result import Prediction, average, concatenate
from ._running import predicting, predictive, with_missing_arguments

DEFAULT_BATCH_SIZE = 256


def predict(
    model: Model,
    guide: Any,
    x: Any,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    keep_draws: bool = False,
    balanced: bool = True,
    site: str | None = None,
) -> Prediction:
    """Average the predictive distributions of ``num_samples`` draws (30 by default).

    Every batch meets the same draws. If the guide holds no more distinct networks than
    ``num_samples``, each runs once with its exact weight.

    :param guide: any Pyro guide, an ensemble from ``gather``, or an ``MCMC`` run.
    :param x: the inputs, or a ``DataLoader``. A hand-written model gets a tuple as its arguments,
        whole unless ``batch_size`` is given.
    :param keep_draws: keep every draw's class probabilities, for ``interval``.
    :param balanced: use each component in proportion to its weight, rather than independently.
    :param site: the site to predict, if a hand-written model has several.
    """
    draws = Draws(model, guide, num_samples, shared_seed(Shard()), balanced=balanced)
    batches = open_batches(x, without_targets(model, is_stream(x)), _batch_size(model, batch_size))
    with predicting(model, guide):
        parts = [
            predict_batch(draws, with_missing_arguments(model, batch.args), site, keep_draws)[0]
            for batch in batches.epoch()
        ]
    return concatenate(parts)


def held_out_batches(
    model: Model, data: Any, batch_size: int | None, shard: Shard | None = None
) -> Batches:
    size = _batch_size(model, batch_size)
    return open_batches(data, with_targets(model), size, shard=shard or Shard())


def _batch_size(model: Model, given: int | None) -> int | None:
    return DEFAULT_BATCH_SIZE if given is None and isinstance(model, LiftedModel) else given


def distributions(
    draws: Draws, args: Arguments, site: str | None = None
) -> Iterator[tuple[Any, Any, Tensor | None]]:
    """For one batch: each draw, its distribution, and the targets if there are any."""
    args = placement_of(draws.model)(args)
    checked = len(args) < 2 or not isinstance(draws.model, LiftedModel)
    for sample, distribution, y in predictive(draws(*args), args, site):
        if not checked:
            sample.model.likelihood.check_targets(args[1], distribution)  # type: ignore[attr-defined]
            checked = True
        yield sample, distribution, y


def predict_batch(
    draws: Draws, args: Arguments, site: str | None, keep_draws: bool = False
) -> tuple[Prediction, Tensor | None]:
    targets = None

    def weighted() -> Iterator[tuple[float, Any]]:
        nonlocal targets
        for sample, distribution, y in distributions(draws, args, site):
            targets = y
            yield sample.weight, distribution

    likelihood = getattr(draws.model, "likelihood", None)
    built_in = isinstance(draws.model, LiftedModel) and not isinstance(likelihood, Custom)
    class_dim = getattr(likelihood, "class_dim", -1) if built_in else -1
    prediction = average(weighted(), class_dim, keep_draws=keep_draws)
    if built_in and prediction.mean.isnan().any():
        raise FloatingPointError(
            "The network's output is NaN although the data are finite. Check its weights, "
            "and the scale of the inputs."
        )
    return prediction, targets


def require_targets(y: Tensor | None) -> Tensor:
    if y is None:
        raise ValueError("The model observed nothing. Include the targets in the data.")
    return y
