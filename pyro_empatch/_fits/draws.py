"""One call's draws from a fit, and what they predict for each batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._data import (
    Arguments,
    Batches,
    Data,
    Shard,
    is_stream,
    map_tensors,
    open_batches,
    tensors_in,
)
from .._model import lifted_in, placement_of, runs_directly, with_targets, without_targets
from .._predictive import Prediction, Scores, average, join_scores, score_prediction
from .fit import Fit, Plan
from .running import Sample

DEFAULT_BATCH_SIZE = 256


class Draws:
    def __init__(self, fit: Fit, num_samples: int | None, plan: Plan) -> None:
        self.fit, self._place = fit, placement_of(fit.model)
        self.stream = fit.stream(
            replace(plan, count=fit.usual_draws() if num_samples is None else num_samples)
        )
        lifted = lifted_in(fit.model)
        self._likelihood = None if lifted is None else lifted.likelihood

    def distributions(
        self, args: Arguments, site: str | None = None
    ) -> Iterator[tuple[Sample, Distribution, Tensor | None]]:
        """For one batch: each draw, its distribution, and the targets if there are any."""
        args = self._place(args)
        for number, sample in enumerate(self.stream(args, {})):
            yield sample, *sample.predictor(sample, args, site, check=number == 0)

    def predict(
        self, args: Arguments, site: str | None, keep_draws: bool = False
    ) -> tuple[Prediction, Tensor | None]:
        targets, likelihood = None, self._likelihood

        def weighted() -> Iterator[tuple[float, Distribution]]:
            nonlocal targets
            for sample, distribution, y in self.distributions(args, site):
                targets = y
                yield sample.weight, distribution

        class_dim = -1 if likelihood is None else likelihood.class_dim
        prediction = average(weighted(), class_dim, keep_draws=keep_draws)
        if likelihood is not None and likelihood.tempers and prediction.mean.isnan().any():
            raise FloatingPointError(
                "The network's output is NaN although the data are finite. Check its weights, "
                "and the scale of the inputs."
            )
        return prediction, targets

    def score(self, args: Arguments, site: str | None) -> Scores:
        prediction, y = self.predict(args, site)
        scores = score_prediction if self._likelihood is None else self._likelihood.scores
        return {k: v.flatten().cpu() for k, v in scores(prediction, require_targets(y)).items()}


def score_each(sources: Sequence[Draws], batches: Batches, site: str | None) -> list[Scores]:
    """The data are read once, so the rows line up even if a loader shuffles them."""
    parts = [[draws.score(batch.args, site) for draws in sources] for batch in batches.epoch()]
    return [join_scores([part[i] for part in parts]) for i in range(len(sources))]


def batches_for(
    fit: Fit, data: Data, size: int | None, shard: Shard = Shard(), *, targets: bool = True
) -> Batches:
    arrange = with_targets(fit.model) if targets else without_targets(fit.model, is_stream(data))
    size = DEFAULT_BATCH_SIZE if size is None and fit.lifted else size
    return open_batches(data, arrange, size, shard=shard)


def whole_data(fit: Fit, data: Data, batch_size: int | None) -> list[Arguments]:
    """All the data in memory: in batches for a lifted model, and as one for a hand-written one."""
    if fit.lifted is None and not is_stream(data):  # The model may mask NaNs itself.
        return [with_targets(fit.model)(data)]
    batches = [batch.args for batch in batches_for(fit, data, batch_size or 1024).epoch()]
    if runs_directly(fit.model) or len(batches) == 1:
        return batches
    columns = iter(
        [
            torch.cat(own) if own[0].dim() else own[0]
            for own in zip(*map(tensors_in, batches), strict=True)
        ]
    )
    return [map_tensors(lambda _: next(columns), batches[0])]


def require_targets(y: Tensor | None) -> Tensor:
    if y is None:
        raise ValueError("The model observed nothing. Include the targets in the data.")
    return y
