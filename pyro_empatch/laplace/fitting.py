"""From rows to a ``PostHocLaplace``, in two passes: over training rows, and over reference rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn import functional

from .._core.batches import Batch, Batches
from .._core.distributions import has_classes
from .._core.targets import Targets
from .._core.tensors import Data
from .._program.program import Conditional
from ..network.fingerprint import Fingerprint
from ..prediction.batches import batches_for, require_targets
from ..prediction.draws import Draws
from ..prediction.fit import Fit
from .approximation import LinearisedLaplace
from .features import FeatureMoments, Watched
from .ggn import GGN, LowRankGGN
from .linearisation import Linearisation, NetworkAtPoint
from .ood import CLASSES, OUTPUT_WEIGHT, OODScore
from .posthoc import PostHocLaplace
from .scaling import ReferenceBatch, has_room
from .selection import LayerTrace, example_of
from .widening import fisher_information

MOST_TRAINING_ROWS, MOST_HELD_OUT_ROWS = 2048, 8192
_FEWEST_REFERENCE_ROWS = 2
_MOST_EXACT_LEVERAGE, _MOST_KFAC_LEVERAGE = 0.9, 0.25
"""Limits on the effective parameters for each target. KFAC overstates them in hidden layers."""


class Curvature(NamedTuple):
    """One head's ``ggn`` over the weights of its ``linearisation``, from so many ``targets``."""

    linearisation: Linearisation
    ggn: GGN
    targets: float = 0.0


class TrainingSums(NamedTuple):
    """Each linearised head's curvature, and the ``moments`` of the ``watched`` layers."""

    curvatures: dict[str, Curvature]
    watched: Watched
    moments: dict[str, FeatureMoments]
    rows: int
    weight: float


class Seen(NamedTuple):
    """What training rows have gone into: the ``sums``, under each head's prior precision."""

    sums: TrainingSums
    precisions: Mapping[str, float]


def sum_training_rows(
    network: NetworkAtPoint,
    empty: Mapping[str, tuple[Linearisation, GGN]],
    watched: Watched,
    batches: Iterable[Batch],
    weight: float,
) -> TrainingSums:
    """Fill the ``empty`` GGNs from rows that each stand for ``weight``, and sum their features."""
    heads = {site: linearisation for site, (linearisation, _) in empty.items()}
    targets, rows = dict.fromkeys(empty, 0.0), 0
    moments: dict[str, FeatureMoments] = {}
    for batch in batches:
        x, y = network.placed(batch.args)
        output, jacobians, features = network.with_jacobians(x, heads, watched)
        conditionals, rows = network.conditionals(output, y), rows + batch.size
        for site, (linearisation, ggn) in empty.items():
            _, distribution, head_y, _ = conditionals[site]
            ones = jacobians[site][0].inputs.new_ones(distribution.batch_shape)
            counts = weight * require_targets(head_y).counted(ones)
            targets[site] += float(counts.sum())
            ggn.add_batch(linearisation.route, jacobians[site], distribution, counts)
        _add_features(moments, features, next(iter(conditionals.values())))
    if not all(targets.values()):
        raise ValueError("Every target is missing, so the data decide nothing.")
    curvatures = {site: Curvature(*empty[site], targets[site]) for site in empty}
    return TrainingSums(curvatures, watched, moments, rows, weight)


def _add_features(
    moments: dict[str, FeatureMoments], features: Sequence[Tensor], first_head: Conditional
) -> None:
    distribution, y = first_head.distribution, require_targets(first_head.targets)
    if not features or not (weights := _row_weights(y, features[0])).any():
        return
    for number, rows in enumerate(features[:-1]):
        moments.setdefault(str(number), FeatureMoments()).add(rows, weights)
    if isinstance(distribution, Categorical) and len(distribution.batch_shape) == 1:
        labels = y.values.argmax(1) if y.soft else y.values
        if (weights := y.counted(torch.ones_like(weights))).any():
            by_class = moments.setdefault(CLASSES, FeatureMoments(distribution.logits.shape[1]))
            by_class.add(functional.normalize(features[-2]), weights, labels)


def _row_weights(y: Targets, rows: Tensor) -> Tensor:
    return rows.new_ones(len(rows)) if y.weights is None else y.weights.to(rows)


def unscaled_laplace(
    trace: LayerTrace, sums: TrainingSums, precisions: Mapping[str, float], feature_axes: int
) -> PostHocLaplace:
    """The approximation at s = 1 under these prior ``precisions``. Its score is not ranked yet."""
    heads = {
        site: LinearisedLaplace(
            linearisation, ggn.covariance(precisions[site]), has_classes(trace.distributions[site])
        )
        for site, (linearisation, ggn, _) in sums.curvatures.items()
    }
    metrics = {
        name + key: tensor
        for key, moments in sums.moments.items()
        for name, tensor in moments.metric(feature_axes).items()
    }
    laplace = PostHocLaplace(
        point={},
        fingerprint=Fingerprint({}),
        is_posterior=False,
        heads=heads,
        ood_score=OODScore(
            sums.watched, metrics | {"output_weight": torch.tensor(OUTPUT_WEIGHT, device="cpu")}
        )
        if sums.moments
        else None,
        example=example_of(trace.x),
    )
    return laplace.to(trace.network.runner.placement)


def rank_reference_rows(
    laplace: PostHocLaplace,
    network: NetworkAtPoint,
    batches: Iterable[Batch],
    *,
    seen: Seen | None = None,
    draws: Draws | None = None,
) -> tuple[PostHocLaplace, dict[str, list[ReferenceBatch]]]:
    """The approximation whose OOD score ranks among these rows, and what its heads predict there.

    Rows that training has ``seen`` are each scored as if it had been left out. The predictions are
    those of any ``draws``, and otherwise of the linearisation point.
    """
    score, (first, first_head) = laplace.ood_score, next(iter(network.likelihood.heads().items()))
    if score is not None:
        laplace = replace(laplace, ood_score=(score := score.with_offset(first_head.offset)))
    references: dict[str, list[ReferenceBatch]] = {site: [] for site in laplace.heads}
    scored = []
    for batch in batches:
        x, y = network.placed(batch.args)
        at_batch = laplace.at_batch(network, forward := laplace.pass_over(network, x))
        conditionals = network.conditionals(at_batch.output, y)
        if score is not None and (features := at_batch.features):
            _, distribution, targets, _ = conditionals[first]
            targets, uncertainty = require_targets(targets), at_batch.uncertainty
            if seen:
                score = score.for_seen_rows(has_classes(distribution))
            if seen and first in laplace.heads and not has_classes(distribution):
                information = seen.sums.weight * targets.counted(fisher_information(distribution))
                variance = seen.sums.curvatures[first].ggn.left_out_variance(
                    seen.precisions[first],
                    forward.jacobians[first],
                    at_batch.variances[first].diagonal(),
                    information,
                )
                uncertainty = score.uncertainty(distribution, first_head, variance)
            scores = score.scores(features, uncertainty, seen is not None)
            scored.append((scores, features[-1], _row_weights(targets, scores)))
        for site, reference in references.items():
            if has_room(reference):
                own = (
                    [conditionals[site]] if draws is None else draws.conditionals(batch.args, site)
                )
                reference.append(ReferenceBatch.of(list(own), at_batch.variances[site]))
    if (
        score is None
        or sum(int(weights.count_nonzero()) for *_, weights in scored) < _FEWEST_REFERENCE_ROWS
    ):
        return replace(laplace, ood_score=None), references
    return replace(
        laplace, ood_score=score.ranked(*map(torch.cat, zip(*scored, strict=True)))
    ), references


def count_weights(trace: LayerTrace, linearisation: Linearisation) -> int:
    return sum(trace.weights[name].value.numel() for name in linearisation.weights)


def mean_leverage(curvature: Curvature, effective_parameters: float) -> float:
    """The effective parameters for each target, as far as this kind of GGN can be believed."""
    is_exact = isinstance(curvature.ggn, LowRankGGN) or curvature.linearisation.route != "backward"
    limit = _MOST_EXACT_LEVERAGE if is_exact else _MOST_KFAC_LEVERAGE
    return min(effective_parameters / curvature.targets, limit)


def rereadable_batches(fit: Fit, data: Data, batch_size: int | None) -> Batches:
    """The batches, whose arguments are the inputs alone if the data have no targets."""
    if isinstance(data, Iterator):
        raise ValueError(
            "The rows are read more than once. Pass a DataLoader or a list of batches."
        )
    return batches_for(fit, data, batch_size, targets=None)


def has_targets(rows: Batches | None) -> bool:
    return rows is not None and len(rows.first().args) > 1
