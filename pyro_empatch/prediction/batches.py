"""One call's draws from a fit, and what they predict for each batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.distributions import Distribution

from .._core.batches import Arguments, Batches, in_order, is_stream, open_batches
from .._core.prediction import Averager, Prediction, bytes_kept
from .._core.processes import Shard
from .._core.scores import Scores, join_scores, observed_only, score_prediction
from .._core.targets import Targets
from .._core.tensors import Data, check_finite, map_tensors, require_memory, tensors_in
from .._program.calling import lifted_in, placement_of, with_targets, without_targets
from .._program.program import DirectProgram, Sample
from ..network.likelihood import Likelihood
from ..network.loss import Loss
from .fit import Fit
from .plan import Plan

_BATCH_SIZE = 256


class BatchPredictor:
    def __init__(self, fit: Fit, num_samples: int | None, plan: Plan) -> None:
        self.fit, self._place = fit, placement_of(fit.model)
        self.count = fit.usual_draws() if num_samples is None else num_samples
        self.stream = fit.stream(replace(plan, count=self.count))
        lifted = lifted_in(fit.model)
        self._heads = {} if lifted is None else lifted.likelihood.heads()

    def head(self, site: str | None) -> Likelihood | None:
        """A lifted model's likelihood at ``site``, or its first."""
        return self._heads.get(site or next(iter(self._heads), ""))

    def sites(self, args: Arguments) -> list[str]:
        """A lifted model's heads that its network gives in evaluation."""
        sample = next(self.stream(args, {}))
        program = sample.program
        return list(
            program.parts(sample, args) if isinstance(program, DirectProgram) else self._heads
        )

    def distributions(
        self, args: Arguments, site: str | None = None
    ) -> Iterator[tuple[Sample, Distribution, Targets | None]]:
        """For one batch: each draw, its distribution, and the targets if there are any."""
        args = (*self._place(args[:1]), *self._place.precise(args[1:]))
        for number, sample in enumerate(self.stream(args, {})):
            yield sample, *sample.program.distribution(sample, args, site, check=number == 0)

    def predict(
        self, args: Arguments, site: str | None, keep_draws: bool = False, batches: int = 1
    ) -> tuple[Prediction, Targets | None]:
        """One batch's prediction, and any targets. So many ``batches`` have to fit in memory."""
        head = self.head(site)
        averager = Averager(-1 if head is None else head.class_dim, keep_draws=keep_draws)
        for number, (sample, distribution, y) in enumerate(self.distributions(args, site)):
            if number == 0:  # A mixture of few points has fewer draws than were asked for.
                draws, targets = min(self.count, math.ceil(1 / (sample.weight or 1))), y
                first = sample.program
                require_memory(
                    batches * bytes_kept(distribution, draws, keep_draws),
                    f"The prediction of {draws:,} draws",
                    "Lower num_samples, or predict fewer rows at a time.",
                    self._place.device,
                )
            averager.add(sample.weight, distribution)
        prediction = averager.prediction(first.unfamiliarity(), first.caveat)
        if (head is None or head.tempers) and prediction.mean.isnan().any():
            check_finite(args[:1] if head else args)
            if head is not None:
                raise FloatingPointError(
                    "The network's output is NaN although the data are finite. Check its weights, "
                    "and the scale of the inputs."
                )
        return prediction, targets

    def score(
        self,
        args: Arguments,
        site: str | None,
        only_density: bool = False,
        predicted: tuple[Prediction, Targets | None] | None = None,
    ) -> Scores:
        """One batch's scores, from what was ``predicted`` for it if that is at hand."""
        head = self.head(site)
        if isinstance(head, Loss):
            each = [(s.weight, d, require_targets(y)) for s, d, y in self.distributions(args, site)]
            rows = [w * head.log_likelihood(d, replace(y, weights=None)) for w, d, y in each]
            return observed_only({"log_prob": torch.stack(rows).sum(0)}, each[0][2])
        prediction, y = predicted or self.predict(args, site)
        targets = require_targets(y)
        given = targets.marked()
        if targets.soft and given.dim() > len(prediction.noise.shape):
            given = given.movedim(-1, -1 if head is None else head.class_dim)
        if only_density:
            return observed_only({"log_prob": prediction.log_prob(given)}, targets)
        scores = score_prediction if head is None else head.scores
        return observed_only(scores(prediction, given), targets)


def score_each(
    sources: Sequence[BatchPredictor],
    batches: Batches,
    site: str | None,
    only_density: bool = False,
) -> list[Scores]:
    """Each source's scores. The data are read once, so rows line up even if a loader shuffles."""
    parts = [
        [d.score(batch.args, site, only_density) for d in sources] for batch in batches.epoch()
    ]
    return [join_scores([part[i] for part in parts]) for i in range(len(sources))]


def batches_for(
    fit: Fit, data: Data, size: int | None, shard: Shard = Shard(), *, targets: bool = True
) -> Batches:
    arrange = with_targets(fit.model, fit.columns)
    if not targets:
        arrange = without_targets(fit.model, is_stream(data), fit.columns)
    local = [name for member in fit.members for name in member.record.rows.local]
    if local and size is not None:
        raise ValueError(
            f"The latent {local[0]!r} has a value for each row, so leave batch_size out."
        )
    size = _BATCH_SIZE if size is None and fit.lifted else size
    return open_batches(in_order(data, ordered=not targets), arrange, size, shard=shard)


def whole_data(fit: Fit, data: Data, batch_size: int | None) -> list[Arguments]:
    """All the data in memory: in batches for a lifted model, and as one for a hand-written one."""
    if fit.lifted is None and not is_stream(data):  # The model may mask NaNs itself.
        return [with_targets(fit.model, fit.columns)(data)]
    batches = [batch.args for batch in batches_for(fit, data, batch_size or 1024).epoch()]
    if fit.program().is_direct or len(batches) == 1:
        return batches
    columns = iter(
        [
            torch.cat(parts) if parts[0].dim() else parts[0]
            for parts in zip(*map(tensors_in, batches), strict=True)
        ]
    )
    return [map_tensors(lambda _: next(columns), batches[0])]


def require_targets(y: Targets | None) -> Targets:
    if y is None:
        raise ValueError("The model observed nothing. Include the targets in the data.")
    return y
