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
from .._core.tensors import Data
from .._program.program import Conditional
from ..network.fingerprint import Fingerprint
from ..prediction.batches import batches_for, require_targets
from ..prediction.draws import Draws
from ..prediction.fit import Fit
from .approximation import LinearisedLaplace
from .ggn import GGN, LowRankGGN
from .linearisation import Linearisation, NetworkAtPoint
from .ood import CLASSES, FeatureMoments, OODScore
from .posthoc import PostHocLaplace
from .scaling import ReferenceBatch, has_room
from .selection import LayerTrace, example_of

MOST_TRAINING_ROWS, MOST_HELD_OUT_ROWS = 2048, 8192
_FEWEST_REFERENCE_ROWS = 2
_MOST_EXACT_LEVERAGE, _MOST_KFAC_LEVERAGE = 0.9, 0.25
"""Limits on the effective parameters for each target. KFAC overstates them in hidden layers."""
_RANKED_AMONG_SEEN = (
    "This unfamiliarity ranks inputs among rows that the classifier was trained on, and is surer "
    "of, so it raises more false alarms than it says. Give other rows to holdout=."
)


class Curvature(NamedTuple):
    """One head's ``ggn`` over the weights of its ``linearisation``, from so many ``targets``."""

    linearisation: Linearisation
    ggn: GGN
    targets: float = 0.0


class TrainingSums(NamedTuple):
    """Each linearised head's curvature, and the ``moments`` of the inputs of ``feature_layers``."""

    curvatures: dict[str, Curvature]
    feature_layers: Sequence[str]
    moments: dict[str, FeatureMoments]
    rows: int
    weight: float


def sum_training_rows(
    network: NetworkAtPoint,
    empty: Mapping[str, tuple[Linearisation, GGN]],
    feature_layers: Sequence[str],
    batches: Iterable[Batch],
    weight: float,
) -> TrainingSums:
    """Fill the ``empty`` GGNs from rows that each stand for ``weight``, and sum their features."""
    heads = {site: linearisation for site, (linearisation, _) in empty.items()}
    targets, rows = dict.fromkeys(empty, 0.0), 0
    moments: dict[str, FeatureMoments] = {}
    for batch in batches:
        x, y = network.placed(batch.args)
        output, jacobians, features = network.with_jacobians(x, heads, feature_layers)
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
    return TrainingSums(curvatures, feature_layers, moments, rows, weight)


def _add_features(
    moments: dict[str, FeatureMoments], features: Sequence[Tensor], first_head: Conditional
) -> None:
    for number, rows in enumerate(features):
        moments.setdefault(str(number), FeatureMoments()).add(rows)
    distribution, y = first_head.distribution, require_targets(first_head.targets)
    if features and isinstance(distribution, Categorical) and len(distribution.batch_shape) == 1:
        directions = functional.normalize(features[-1])
        labels = y.values.argmax(1) if y.soft else y.values
        if y.seen is not None:
            directions, labels = directions[y.seen], labels[y.seen]
        if len(labels):
            by_class = moments.setdefault(CLASSES, FeatureMoments(distribution.logits.shape[1]))
            by_class.add(directions, labels)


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
        caveat=None,
        heads=heads,
        ood_score=OODScore(sums.feature_layers, metrics) if sums.feature_layers else None,
        example=example_of(trace.x),
    )
    return laplace.to(trace.network.runner.placement)


def rank_reference_rows(
    laplace: PostHocLaplace,
    network: NetworkAtPoint,
    batches: Iterable[Batch],
    *,
    seen: bool,
    draws: Draws | None = None,
) -> tuple[PostHocLaplace, dict[str, list[ReferenceBatch]]]:
    """The approximation whose OOD score ranks among these rows, and what its heads predict there.

    The rows were ``seen`` if they are training rows. The predictions are those of any ``draws``,
    and otherwise of the linearisation point.
    """
    ood_score, first_head = laplace.ood_score, next(iter(network.likelihood.heads().values()))
    if ood_score is not None:
        laplace = replace(
            laplace, ood_score=(ood_score := ood_score.with_offset(first_head.offset))
        )
    references: dict[str, list[ReferenceBatch]] = {site: [] for site in laplace.heads}
    scores, rows, is_classifier = [], 0, False
    for batch in batches:
        x, y = network.placed(batch.args)
        at_batch = laplace.at_batch(network, laplace.pass_over(network, x))
        conditionals, rows = network.conditionals(at_batch.output, y), rows + batch.size
        is_classifier = has_classes(next(iter(conditionals.values())).distribution)
        if ood_score is not None:
            scores.append(ood_score.scores(at_batch.features, at_batch.uncertainty, seen))
        for site, reference in references.items():
            if has_room(reference):
                own = (
                    [conditionals[site]] if draws is None else draws.conditionals(batch.args, site)
                )
                reference.append(ReferenceBatch.of(list(own), at_batch.variances[site]))
    if ood_score is not None:
        ood_score = ood_score.ranked(torch.cat(scores)) if rows >= _FEWEST_REFERENCE_ROWS else None
    caveat = _RANKED_AMONG_SEEN if seen and is_classifier else None
    return replace(laplace, ood_score=ood_score, caveat=caveat), references


def count_weights(trace: LayerTrace, linearisation: Linearisation) -> int:
    return sum(trace.weights[name].value.numel() for name in linearisation.weights)


def mean_leverage(curvature: Curvature, effective_parameters: float) -> float:
    """The effective parameters for each target, as far as this kind of GGN can be believed."""
    is_exact = isinstance(curvature.ggn, LowRankGGN) or curvature.linearisation.route != "backward"
    limit = _MOST_EXACT_LEVERAGE if is_exact else _MOST_KFAC_LEVERAGE
    return min(effective_parameters / curvature.targets, limit)


def rereadable_batches(fit: Fit, data: Data, batch_size: int | None) -> Batches:
    if isinstance(data, Iterator):
        raise ValueError(
            "The rows are read more than once. Pass a DataLoader or a list of batches."
        )
    return batches_for(fit, data, batch_size)
