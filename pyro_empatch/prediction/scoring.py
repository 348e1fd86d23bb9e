"""One batch's prediction from a call's draws, and its scores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch

from .._core.batches import Arguments, Batches
from .._core.targets import Targets
from .._core.tensors import check_finite, require_memory
from ..network.likelihood import Likelihood
from ..network.loss import Loss
from .averaging import Averager, bytes_kept
from .batches import require_targets
from .draws import Draws
from .result import Prediction
from .scores import Scores, join_scores, observed_only


def predict_batch(
    draws: Draws, args: Arguments, site: str | None, keep_draws: bool = False, batches: int = 1
) -> tuple[Prediction, Targets | None]:
    """One batch's prediction, and any targets. So many ``batches`` have to fit in memory."""
    head, conditionals = draws.head(site), draws.conditionals(args, site)
    first = next(conditionals)
    # A mixture of few points has fewer draws than were asked for.
    count = min(draws.count, math.ceil(1 / (first.weight or 1)))
    require_memory(
        batches * bytes_kept(first.distribution, count, keep_draws),
        f"The prediction of {count:,} draws",
        "Lower num_samples, or predict fewer rows at a time.",
        draws.place.device,
    )
    averager = Averager(-1 if head is None else head.class_dim, keep_draws=keep_draws)
    for conditional in chain([first], conditionals):
        averager.add(conditional.weight, conditional.distribution)
    prediction = averager.prediction(first.unfamiliarity)
    if (head is None or head.tempers) and prediction.mean.isnan().any():
        check_finite(args[:1] if head else args)
        if head is not None:
            raise FloatingPointError(
                "The network's output is NaN although the data are finite. Check its weights, "
                "and the scale of the inputs."
            )
    return prediction, first.targets


def score_batch(
    draws: Draws, args: Arguments, site: str | None, only_density: bool = False
) -> Scores:
    """One batch's scores. A loss has no density, and is averaged over the draws instead."""
    head = draws.head(site)
    if not isinstance(head, Loss):
        prediction, targets = predict_batch(draws, args, site)
        return score_prediction(prediction, require_targets(targets), head, only_density)
    terms = []
    for weight, outputs, targets, _ in draws.conditionals(args, site):
        unweighted = replace(require_targets(targets), weights=None)
        terms.append(weight * head.log_likelihood(outputs, unweighted))
    return observed_only({"log_prob": torch.stack(terms).sum(0)}, require_targets(targets))


def score_prediction(
    prediction: Prediction, targets: Targets, head: Likelihood | None, only_density: bool
) -> Scores:
    y = targets.marked()
    if targets.soft and y.dim() > prediction.noise.dim():
        y = y.movedim(-1, -1 if head is None else head.class_dim)
    if only_density:
        return observed_only({"log_prob": prediction.log_prob(y)}, targets)
    return observed_only(
        prediction.scores(y) if head is None else head.scores(prediction, y), targets
    )


def score_all(
    rivals: Sequence[Draws], batches: Batches, site: str | None, only_density: bool = False
) -> list[Scores]:
    """Each rival's scores. The data are read once, so rows line up even if a loader shuffles."""
    by_batch = [
        [score_batch(draws, batch.args, site, only_density) for draws in rivals]
        for batch in batches.epoch()
    ]
    return [join_scores([scores[i] for scores in by_batch]) for i in range(len(rivals))]
