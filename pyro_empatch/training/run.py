"""One run through the epochs, on one split of the rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict

import torch

from .._core.batches import Batches, first_rows
from .._core.processes import from_each_process, randomness_kept
from ..prediction.calibration import Score
from ..prediction.fit import Settings
from ..prediction.predicting import evaluate
from .average import Average
from .checkpoint import Backup
from .choice import (
    Choice,
    calibration,
    choose_spread,
    choose_weights,
    keep_rates,
    predictive_spread,
    set_temperatures,
)
from .holdout import HeadScores, Split, overfitting_gap, score_heads
from .options import History
from .steps import PROBE_ROWS, Stepper
from .units import Units, in_standard_units

_CHECK_COST, _FEWEST_CHECKS = 0.15, 10
"""The gap is measured on this share of the rows that are trained, or so often if that is more."""
_UNJUDGED_SHARE = 0.5


class Run:
    """One run through the epochs.

    ``spread`` is the next epoch's, which follows the gap, or else a ``plan`` that folds made.

    Between epochs the guide has the spread that it would predict with. ``start`` holds the scores
    of carved rows before training, and ``earlier`` each head's temperature then.
    """

    def __init__(
        self, stepper: Stepper, split: Split, units: list[Units], earlier: dict[str, float]
    ) -> None:
        self.stepper, self.split, self.units, self.earlier = stepper, split, units, earlier
        self.fit, self.options = stepper.fit, stepper.options
        self.history, self.spread, self.plan = History(), 0.0, list[float]()
        self.start: HeadScores = {}
        self.average = Average(stepper.updater.parameters) if self.options.average else None
        self.best = Backup([*stepper.state, *(self.average.values if self.average else ())])
        self._probe: Batches = split.train
        self._watched = None
        if split.held is not None and self.adapts:
            with randomness_kept(split.held.generator, seed=0):
                stride = max((split.held.num_rows or 0) // (2 * PROBE_ROWS), 1)
                some = itertools.islice(split.held.epoch(), 0, None, stride)
                self._watched = first_rows(some, 2 * PROBE_ROWS)

    @property
    def adapts(self) -> bool:
        judged = self.split.held is not None or bool(self.split.folds)
        return judged and any(self.fit.adaptive)

    @property
    def is_over(self) -> bool:
        return self.history.stopped_early or len(self.history) == self.options.epochs

    def epoch(self, advance: Callable[[int], object]) -> None:
        """Train for one epoch, validate, and set the next one's spread."""
        history, number = self.history, len(self.history)
        if number == 0 and self.split.carved and self.split.held is not None:
            self._set_spread(0.0)
            self.start = score_heads(self.fit, self.split.held, 1, tempered=True)
        self.spread = self.plan[min(number, len(self.plan) - 1)] if self.plan else self.spread
        try:
            self._set_spread(self.spread)
            sigma = self.fit.guide.sigma if self.adapts else None
            with in_standard_units(self.units):
                if not self.stepper.good.copies:
                    self.stepper.good.keep()
                trained = self.stepper.epoch(self.split, number, self.average, advance)
            self._probe = trained.probe
            history.loss.append(trained.loss)
            history.nll.append(trained.nll)
            history.lr.append(trained.lr)
            if sigma is not None:
                history.spread.append(self.spread)
                history.sigma.append(sigma)
            self._follow_gap(trained.rows)
        finally:
            self._set_spread(predictive_spread(self.spread))
        self.stepper.updater.end_epoch(self._validate(number))

    def _set_spread(self, spread: float) -> None:
        if self.adapts:
            self.fit.set_spread(spread)

    def _follow_gap(self, rows: float) -> None:
        """Move the spread halfway to the mean network's gap, if it is time to measure that."""
        if self._watched is None or self.is_over:
            return
        cost = (self._watched.num_rows or 0) + PROBE_ROWS
        longest = (self.options.epochs or 1) // _FEWEST_CHECKS
        if len(self.history) % max(min(round(cost / (_CHECK_COST * rows)), longest), 1) == 0:
            self._set_spread(0.0)
            gap = overfitting_gap(
                score_heads(self.fit, self._watched, 1), score_heads(self.fit, self._probe, 1)
            )
            self.spread = (self.spread + from_each_process(gap, self.stepper.team.shard)[0]) / 2

    def _validate(self, number: int) -> float:
        """The validation NLL, which may end the run; without validation data, the loss."""
        history, options = self.history, self.options
        if options.validation is None:
            return history.loss[-1]
        self.measure_components()
        shared = {k: getattr(options, k) for k in ("num_samples", "batch_size", "distributed")}
        with randomness_kept(self.split.train.generator, self.stepper.seed):
            found = evaluate(self.fit.model, self.fit.guide, options.validation, **shared)
        history.validation.append(found)
        if history.best_epoch is None or found["nll"] < history["val_nll"][history.best_epoch]:
            history.best_epoch = number
            if options.patience is not None:
                self.best.keep()
        elif number - history.best_epoch >= (options.patience or math.inf):
            history.stopped_early = True
        return found["nll"]

    def measure_components(self) -> None:
        self.stepper.measure_components(self.split, self._probe)

    def finish(self, choice: Choice | None = None) -> Choice:
        """End with the weights and the spread that held-out rows choose, or with a given choice."""
        if self.options.patience is not None:
            self.best.restore()
        try:
            with in_standard_units(self.units):
                self.stepper.good.keep()
                self._set_spread(0.0)
                if choice is None and self.split.held is not None:
                    return self._choose(self.split.held)
                choice = choice or Choice(_UNJUDGED_SHARE * self._is_averaged)
                self._blend(choice.averaged)
        except BaseException:
            self._set_spread(predictive_spread(self.spread))
            raise
        self._set_spread(choice.spread or 0.0)
        return choice

    def _choose(self, held: Batches) -> Choice:
        shard, history = self.stepper.team.shard, self.history
        share, found = choose_weights(self.fit, held, self._blend, self._is_averaged)
        self._blend(share := from_each_process(share, shard)[0])
        spread = None
        if self.adapts:
            kept = history.best_epoch if self.options.patience else -1
            spread, found = choose_spread(self.fit, held, history.spread[kept or 0], found)
        calibrated = calibration(self.fit, self._probe, found, self.start, self.earlier)
        choice = from_each_process(Choice(share, spread, calibrated), shard)[0]
        self._set_spread(choice.spread or 0.0)
        return choice

    @property
    def _is_averaged(self) -> bool:
        return self.average is not None and self.average.has_begun

    def _blend(self, share: float) -> None:
        """Go this ``share`` of the way from the last weights to their average."""
        self.stepper.good.restore()
        if self.average is not None:
            self.average.blend(share)
        if share or self.adapts:
            self.stepper.measure_norms(self.split, self._probe)
        self.measure_components()

    @torch.no_grad()
    def calibrate(self, choice: Choice) -> None:
        set_temperatures(self.fit, self._probe, choice)
        if choice.calibration:
            heads = self.fit.heads.values()
            self.stepper.team.agree(head.temperature for head in heads)
            rows = self._probe if self.split.train.is_one_shot else self.split.train
            keep_rates(self.fit, self._probe, rows, self.stepper.team.shard)

    def state(self) -> Settings:
        """What a checkpoint needs of the run."""
        return {
            "history": asdict(self.history),
            "spread": self.spread,
            "start": {site: list(score) for site, score in self.start.items()},
            "average": self.average and [self.average.steps, self.average.values],
            "best": self.best.copies,
        }

    def load(self, state: Settings) -> None:
        self.history, self.spread = History(**state["history"]), state["spread"]
        self.start = {site: Score(*kept) for site, kept in state["start"].items()}
        if self.average is not None and state["average"] is not None:
            self.average.steps, saved = state["average"]
            for kept, value in zip(self.average.values, saved, strict=True):
                kept.copy_(value)
        self.best.copies = state["best"]


def mean_spreads(runs: Sequence[list[float]]) -> list[float]:
    """Each epoch's spread, on average over the runs that lasted so long."""
    epochs = itertools.zip_longest(*runs)
    return [sum(lasting := [s for s in each if s is not None]) / len(lasting) for each in epochs]
