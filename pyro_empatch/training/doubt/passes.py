"""The two passes: sums over the training rows, and then the scores of the reference rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from ..._core.batches import Arguments, Batch
from ..._core.targets import Targets, unwrap
from ..._core.widening import information_of
from ..._family.curvature import Curvature, Products, best_precision, effective_parameters
from ..._family.scales import Factors
from ..._program.linearised import LinearisedProgram
from ...network.doubt import Look, Route, Spread, in_chunks
from ...network.familiarity import Familiarity, FeatureSums

Read = dict[str, tuple[Distribution, Targets]]


def look_at(program: LinearisedProgram, args: Arguments) -> tuple[Look, Read]:
    """One pass of the anchor, and each head's own distribution with its checked targets."""
    y, read = program.place.precise(args[1]), {}
    look = program.look(program.place(program.head.inputs(args[0], y)))
    with program.evaluation.running():
        for site, part in program.head.parts(look.output, y).items():
            distribution = part.head(part.output)
            part.head.check_targets(part.y, distribution)
            read[site] = unwrap(distribution), part.head.targets(part.y, distribution)
    return look, read


@dataclass
class Sums:
    """Each linearised head's ``curvatures`` and its ``targets``, and the features' ``moments``."""

    program: LinearisedProgram
    curvatures: dict[str, Curvature]
    targets: dict[str, float] = field(default_factory=dict)
    moments: dict[str, FeatureSums] = field(default_factory=dict)
    left_out: dict[str, Tensor | None] = field(default_factory=dict)
    rows: int = 0
    weight: float = 1.0

    def add(self, batches: Iterable[Batch], weight: float = 1.0) -> None:
        """Add rows, of which each stands for ``weight`` in the curvature."""
        self.weight = weight
        for batch in batches:
            look, read = look_at(self.program, batch.args)
            self.rows += batch.size
            for site, curvature in self.curvatures.items():
                distribution, y = read[site]
                counts = weight * y.counted(
                    look.factors[site][0].inputs.new_ones(distribution.batch_shape)
                )
                self.targets[site] = self.targets.get(site, 0.0) + float(counts.sum())
                route = self.program.doubt.heads[site].route
                _add_curvature(curvature, route, look.factors[site], distribution, counts)
            for i, rows in enumerate(look.features):
                self.moments.setdefault(str(i), FeatureSums()).add(rows)
            distribution, y = next(iter(read.values()))
            if (
                look.features
                and isinstance(distribution, Categorical)
                and len(distribution.batch_shape) == 1
            ):
                rows, labels = torch.nn.functional.normalize(look.features[-1]), y.values
                labels = labels.argmax(1) if y.soft else labels
                if y.seen is not None:
                    rows, labels = rows[y.seen], labels[y.seen]
                if len(rows):
                    classes = FeatureSums(distribution.logits.shape[1])
                    self.moments.setdefault("_classes", classes).add(rows, labels)

    def finish(self, axes: int, seen: bool) -> dict[str, float]:
        """Give the doubt its scales and metrics. Returns each head's effective parameters."""
        doubt, used = self.program.doubt, {}
        for site, curvature in self.curvatures.items():
            if not self.targets[site]:
                raise ValueError("Every target is missing, so the data decide nothing.")
            values, plan = curvature.eigenvalues(), doubt.heads[site]
            weights = (self.program.model.net.get_parameter(n) for b in plan.blocks for n in b)
            optimistic = seen and doubt.is_retrofit and self.program.head.tempers == "scale"
            targets = self.targets[site] if optimistic else math.inf
            precision = best_precision(values, sum(weight.numel() for weight in weights), targets)
            if not doubt.is_retrofit:  # Weight decay has made the weights, and this prior, small.
                precision = curvature.weakened(precision)
                ratios = curvature.left_out(precision)  # A new row stands only for itself.
                self.left_out[site] = None if ratios is None else ratios / self.weight
            plan.scale, used[site] = (
                curvature.scale(precision),
                effective_parameters(values, precision),
            )
        if doubt.familiarity is not None:
            each = ((key, moments.metric(axes)) for key, moments in self.moments.items())
            tensors = {name + key: t for key, metric in each for name, t in metric.items()}
            doubt.familiarity = Familiarity(doubt.familiarity.layers, tensors)
        doubt.follow(self.program.place)
        return used


def _add_curvature(
    curvature: Curvature,
    route: Route,
    factors: Sequence[Factors],
    distribution: Distribution,
    counts: Tensor,
) -> None:
    labels = isinstance(distribution, Categorical)
    each = distribution.probs if labels else information_of(distribution) * counts  # type: ignore[attr-defined]
    if not all(t.isfinite().all() for t in (each, *(f.inputs.sum() for f in factors))):
        raise FloatingPointError(
            "The network's output is not finite although the data are. Check its weights, and the "
            "scale of the inputs."
        )
    if route == "backward":
        columns = each.reshape(len(each), -1).T[:, :, None, None]
        roots = (columns * counts[:, None, None] if labels else columns).sqrt()
        scaled = [Factors(a, g * roots) for a, g in factors]  # Log probabilities' are centred.
        for part in [scaled] if isinstance(curvature, Products) else in_chunks(scaled):
            curvature.add(part)
        return
    assert isinstance(curvature, Products)
    inputs = factors[0].inputs.flatten(0, 1)
    each = (each.flatten(2).mT if route == "transposed" else each).reshape(len(inputs), -1)
    heavy = each * inputs.square().sum(1, True)
    if labels:  # The Fisher information is diag(p) − p pᵀ.
        heavy, traces = heavy * counts.view(-1, 1), (each * (1 - each)).sum(1) * counts.flatten()
        curvature.add_block(0, heavy.sum(0).diag() - heavy.T @ each, inputs, traces)
    else:
        curvature.add_block(0, heavy.sum(0).diag(), inputs, each.sum(1))


def rank_reference(
    program: LinearisedProgram,
    batches: Iterable[Batch],
    seen: bool,
    keep: Callable[[Arguments, Read, dict[str, Spread]], None] | None = None,
) -> int:
    """Rank the ``batches``' rows as familiar, and return how many they are.

    They were ``seen`` if they are training rows. ``keep`` is shown each batch.
    """
    doubt, scores, count = program.doubt, [], 0
    for batch in batches:
        look, read = look_at(program, batch.args)
        with program.evaluation.running():
            reading = doubt.reading(look, program.head)
        if doubt.familiarity is not None:
            scores.append(doubt.familiarity.scores(look.features, reading.doubt, seen))
        if keep is not None:
            keep(batch.args, read, reading.spreads)
        count += batch.size
    if doubt.familiarity is not None:
        doubt.familiarity.rank(torch.cat(scores))
    return count
