"""``Recipe``: all that ``fit`` does besides its steps, for a loop that belongs to the user."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Self

from torch.optim import Optimizer

from .._core.batches import Arguments, Batch
from .._core.file import Settings
from .._core.foreign import TrackingNorm
from .._core.processes import all_reduce_mean, join_processes, shared_seed
from .._core.tensors import Data
from .._program.arguments import Model
from .._program.calling import lifted_in, placed, placement_of
from ..laplace.measuring import measure_after_training
from ..prediction.calibration import Score
from ..prediction.kinds import resolve
from .average import WeightAverage
from .choice import Choice, Ending, Trials, summarise
from .holdout import HeadScores, Split, probe_of, score_heads, split_for_a_loop
from .noise import GapMeter, NoiseSchedule, predictive_spread
from .options import check_counts, check_recipe
from .policy import adaptive, averages_weights, set_spread, usual_schedule
from .rates import Schedule, StepHooks, rate_factor
from .statistics import tracking_norms
from .tracing import trained_parameters
from .units import Units, adopt_units, in_standard_units

_ALMOST = 0.999


@dataclass
class Clock:
    """So many ``epochs`` are over. Of all the ``steps``, ``epoch_start`` came before this epoch."""

    epochs: int = 0
    steps: int = 0
    epoch_start: int = 0
    steps_per_epoch: int | None = None
    in_epoch: bool = False


class Recipe:
    """The whole training recipe, round a loop of your own: with ``SVI``, or any torch optimiser.

    ::

        with Recipe(model, guide, (x, y), holdout=(x_held, y_held), epochs=40) as recipe:
            for epoch in recipe:
                for rows in torch.randperm(len(x)).split(128):
                    svi.step(x[rows], y[rows])

    In each epoch it sets σ from the gap between training and held-out rows, lets the rate fall,
    averages the weights, and has a regression train in standard units. When the block ends it
    chooses the final weights, calibrates them and makes the Laplace pass, as ``fit`` does.
    ``summary`` then says what it chose. If the block raises, the fit is left as training left it.

    :param data: the training rows, as for ``fit``. The recipe reads a few; you train on them.
    :param epochs: how many the run has. Iterating over the recipe yields their numbers.
    :param holdout: rows that your loop does not train on. Without them σ stays small, and nothing
        is calibrated. If it is a share of ``data``, train on ``batches()``.
    :param batch_size: that of your loop, if ``data`` are tensors; 128 is assumed for reading them.
    :param total_steps: the optimiser's steps in the whole run. Without it they are counted in the
        first epoch, so a run of one epoch needs this, ``batch_size`` or a loader for its fall.
    :param scheduler: ``"fall"`` for a constant rate that falls to zero over the last fifth,
        ``"cosine"``, or ``None``. By default it is chosen as in ``fit``, and a rate that has a
        scheduler of yours, or that you change, is left alone.
    :param average: as for ``fit``, and so are ``doubt`` and ``distributed``.
    :param optimizer: follow this one alone, and not every one that holds the fit's parameters.
    """

    def __init__(
        self,
        model: Model,
        guide: Model,
        data: Data,
        *,
        epochs: int,
        holdout: Data = None,
        batch_size: int | None = None,
        total_steps: int | None = None,
        scheduler: Schedule = "auto",
        average: bool | None = None,
        optimizer: Optimizer | None = None,
        doubt: bool = True,
        distributed: bool = True,
    ) -> None:
        self.fit = fit = resolve(model, guide, to_change=True)
        check_counts({"epochs": epochs}, {"batch_size": batch_size, "total_steps": total_steps})
        check_recipe(fit, scheduler, average)
        self.epochs, self._total_steps = int(epochs), total_steps
        self.shard = join_processes(distributed, placement_of(fit.model).device)
        self.optimizer, self._ends_with_laplace = optimizer, doubt
        self._averages = averages_weights(fit) if average is None else average
        self._schedule = usual_schedule(fit) if scheduler == "auto" else scheduler
        self._defers = scheduler == "auto"
        self.seed = shared_seed(self.shard)
        split = data
        if not isinstance(data, Split):
            split = split_for_a_loop(fit, data, holdout, batch_size, self.shard)
        probe = probe_of(split.train)
        self._parameters = trained_parameters(fit, probe.first().args)
        is_read_again = split.held is not None or split.folds or split.train.is_one_shot
        self._probe = probe if is_read_again else split.train
        self._earlier = {site: float(head.temperature.mean()) for site, head in fit.heads.items()}
        self._units: list[Units] = []
        self._is_started = self._is_entered = self.is_trial = False
        self._start_over(split)
        if batch_size is not None or split.train.args is None:
            self.clock.steps_per_epoch = len(split.train) or None

    def _start_over(self, split: Split) -> None:
        self.split, self.clock, self.noise = split, Clock(), NoiseSchedule()
        self.choice: Choice | None = None
        self.trials: Trials | None = None
        self.summary, self.is_finished = "", False
        self.average = WeightAverage(self._parameters) if self._averages else None
        self._hooks = StepHooks(
            lambda: self._parameters, self._after_step, self._before_step, defers=self._defers
        )
        self._untrained: HeadScores = {}
        self._norms: list[TrackingNorm] = []
        self._in_epoch: ExitStack | None = None
        self._handed_out: float | None = None
        self._trained_share, self._meter = 0.0, None
        if split.held is not None and self.adapts:
            self._meter = GapMeter.over(self._probe, split.held, self._num_rows, self.epochs)

    def trial(self, fold: Split) -> "Recipe":
        """A recipe like this one, on one fold of its rows, which ends once it has chosen."""
        trial = copy.copy(self)
        trial._probe, trial.is_trial = probe_of(fold.train), True
        trial._start_over(fold)
        return trial

    @property
    def adapts(self) -> bool:
        """Whether held-out rows or trial runs set the gains' noise."""
        return (self.split.held is not None or bool(self.split.folds)) and any(adaptive(self.fit))

    @property
    def lr(self) -> float:
        """The rate of the last step, with the recipe's factor."""
        return float(self._hooks.lr)

    @property
    def _num_rows(self) -> int:
        lifted = self.fit.lifted
        return self.split.train.num_rows or (1 if lifted is None else lifted.num_data)

    def __enter__(self) -> Self:
        fit, self._is_entered = self.fit, True
        if self.is_finished or self.is_trial:
            return self
        fit.mark_fitted(fitted=False)
        fit.forget_calibration()
        if fit.lifted is not None and not fit.lifted.net.training:
            fit.lifted.train()
        self._hold_frozen_norms()
        if not self._is_started:
            self._units = adopt_units(fit, self.split.train, self.shard)
            self._is_started = True
        return self

    def __iter__(self) -> Iterator[int]:
        """The numbers of the epochs that are left. One that was saved in mid-course is over."""
        if not self._is_entered:
            raise RuntimeError("Loop over a recipe inside its block: with Recipe(...) as recipe.")
        self.end_epoch()
        while self.clock.epochs < self.epochs and not self.is_finished:
            self.begin_epoch()
            yield self.clock.epochs
            self.end_epoch()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._is_entered = False
        try:
            if error is None and not self.is_finished:
                self._finish()
        finally:
            self._leave_epoch()
            if not self.is_trial:
                self.fit.write_mean()
                self.fit.mark_fitted()

    def begin_epoch(self) -> None:
        """Begin the next epoch, or go on with one that has begun. Iterating calls this."""
        if self._in_epoch is not None:
            return
        fit, clock, noise = self.fit, self.clock, self.noise
        if not clock.in_epoch:
            if not clock.epochs and self.split.carved and self.split.held is not None:
                self._set_spread(0.0)
                self._untrained = score_heads(fit, self.split.held, 1, tempered=True)
            if self.trials is not None and self.trials.spreads:
                noise.spread = self.trials.spreads[min(clock.epochs, len(self.trials.spreads) - 1)]
            clock.epoch_start, clock.in_epoch = clock.steps, True
        self._enter_training(noise.spread)
        if self.adapts and len(noise.spreads) == clock.epochs:
            noise.spreads.append(noise.spread)
            noise.sigmas.append(fit.guide.sigma)

    def end_epoch(self) -> None:
        """End any epoch that has begun, and leave the guide as it would predict."""
        clock = self.clock
        if not clock.in_epoch:
            return
        self._leave_epoch()
        clock.epochs, clock.in_epoch = clock.epochs + 1, False
        clock.steps_per_epoch = clock.steps - clock.epoch_start or None
        all_reduce_mean([t for layer in self._norms for t in layer.buffers()], self.shard)
        meter = self._meter
        if meter is not None and clock.epochs < self.epochs and clock.epochs % meter.interval == 0:
            try:
                self.noise.spread = meter.next_spread(self.fit, self.noise.spread, self.shard)
            finally:
                self._set_spread(predictive_spread(self.noise.spread))

    def _enter_training(self, spread: float) -> None:
        self._in_epoch = stack = ExitStack()
        self._handed_out, self._trained_share = None, 0.0
        self._hold_frozen_norms()
        self._set_spread(spread)
        stack.callback(self._set_spread, predictive_spread(spread))
        stack.enter_context(in_standard_units(self._units))
        stack.enter_context(self._hooks.attached(self.optimizer))

    def _hold_frozen_norms(self) -> None:
        """Keep the running statistics of a frozen backbone, and note those that train."""
        if self.fit.lifted is not None and tracking_norms(self.fit.lifted):
            for layer in self.fit.lifted.bind().frozen_norms():
                layer.eval()
        self._norms = tracking_norms(self.fit.module)

    def _leave_epoch(self) -> None:
        if (stack := self._in_epoch) is not None:
            self._in_epoch = None
            stack.close()

    def _set_spread(self, spread: float) -> None:
        if self.adapts:
            set_spread(self.fit, spread)

    def batches(self) -> Iterator[Arguments]:
        """This epoch's shuffled batches of the model's arguments, on the network's device.

        They leave out any share that is held out, and each process gets its own part.
        """
        return (placed(self.fit.model, batch.args) for batch in self.numbered_batches())

    def numbered_batches(self) -> Iterator[Batch]:
        """The same, as they were read, with their sizes and their rows' numbers."""
        train, rows = self.split.train, 0.0
        for number, batch in enumerate(train.epoch(self.clock.epochs, self.seed), 1):
            rows += batch.even_size  # A stream has no length, but a lifted model knows its rows.
            self._handed_out = number / len(train) if len(train) else rows / self._num_rows
            yield batch

    def _before_step(self) -> float:
        """The factor on this step's rate."""
        clock = self.clock
        if clock.steps == clock.epoch_start:  # The loop has now set its layers' modes.
            self._norms = tracking_norms(self.fit.module)
        if self._handed_out is not None:
            share, self._trained_share = self._trained_share, self._handed_out
        elif self.split.carved:
            raise RuntimeError(
                "A share of the data is held out, which only the recipe's own batches leave out. "
                "Train on recipe.batches(), or pass holdout=(x_held, y_held)."
            )
        else:
            share = (clock.steps - clock.epoch_start) / (clock.steps_per_epoch or float("inf"))
        progress = (clock.epochs + min(share, _ALMOST)) / self.epochs
        if self._total_steps is not None:
            progress = min(clock.steps, self._total_steps - 1) / self._total_steps
        return rate_factor(self._schedule, progress)

    def _after_step(self) -> None:
        self.clock.steps += 1
        if self.average is not None:
            self.average.step()

    def ending(self) -> Ending:
        """What the choices at the end of the run are made from."""
        batches = self._probe if self.split.train.is_one_shot else self.split.train
        return Ending(
            self.fit,
            self._parameters,
            self.average,
            self._units,
            self._norms,
            batches,
            self._probe,
            self.clock.steps,
            self.adapts,
            self.seed,
            self.shard,
        )

    def choose(self, epoch: int = -1) -> Choice:
        """Choose the weights, the spread and the temperature, for weights of that ``epoch``."""
        if self.choice is None:
            self.end_epoch()
            ending, held = self.ending(), self.split.held
            try:
                if held is None or self.trials is not None:
                    self.choice = ending.adopt(self.trials and self.trials.choice)
                else:
                    trained = self.noise.spreads[epoch] if self.noise.spreads else 0.0
                    self.choice = ending.choose(held, trained, self._untrained, self._earlier)
            except BaseException:
                self._set_spread(predictive_spread(self.noise.spread))
                raise
            if not self.is_trial:
                ending.calibrate(self.choice)
        return self.choice

    def choose_nothing(self, epoch: int) -> None:
        """Take back the choices, for weights that are again those of that ``epoch``."""
        spread = predictive_spread(self.noise.spreads[epoch]) if self.noise.spreads else None
        self.choice = Choice(0.0, spread)
        self._set_spread(spread or 0.0)
        self.fit.forget_calibration()
        self.ending().measure_components()

    def _finish(self) -> None:
        self.end_epoch()
        if not self.clock.steps:
            raise RuntimeError(
                "No optimiser took a step on this model and guide inside the recipe's epochs. Take "
                "the steps in `for epoch in recipe:`, with a torch or a pyro.optim optimiser."
            )
        fit, choice = self.fit, self.choose()
        if self.is_trial:
            return
        self.summary = summarise(fit, self.split, choice, self.noise.sigmas)
        fit.write_mean()
        if self._ends_with_laplace:
            measure_after_training(fit, self.split.train, self.split.held, self.clock.epochs)
        if (lifted := lifted_in(fit.model)) is not None:
            lifted.net.eval()
        self.is_finished = True

    def state_dict(self) -> Settings:
        """The recipe's state, as tensors and plain values, to save beside the model and guide."""
        self._hooks.settle()
        average = None if self.is_finished else self.average
        return {
            "seed": self.seed,
            "started": self._is_started,
            "finished": self.is_finished,
            "clock": asdict(self.clock),
            "noise": asdict(self.noise),
            "scheduled": self._hooks.scheduled,
            "average": average and [average.steps, average.values],
            "untrained": {site: list(score) for site, score in self._untrained.items()},
            "earlier": self._earlier,
            "units": [[units.name, units.stretch, units.shift] for units in self._units],
            "trials": self.trials and [asdict(self.trials.choice), self.trials.spreads],
            "summary": self.summary,
        }

    def load_state_dict(self, state: Settings) -> None:
        """Go on from that ``state``. Load the model, the guide and the optimiser yourself."""
        if self._in_epoch is not None:
            raise RuntimeError("A recipe's state is loaded before its loop, not inside an epoch.")
        if self.average is not None and state["average"] is not None:
            self.average.load(*state["average"])
        self.seed, self.choice = state["seed"], None
        self._is_started, self.is_finished = state["started"], state["finished"]
        self.clock, self.noise = (
            Clock(**state["clock"]),
            NoiseSchedule(**copy.deepcopy(state["noise"])),
        )
        self._hooks.scheduled, self.summary = state["scheduled"], state["summary"]
        self._untrained = {site: Score(*score) for site, score in state["untrained"].items()}
        self._earlier = dict(state["earlier"])
        self._units = [Units(self.fit, *units) for units in state["units"]]
        if state["trials"] is not None:
            self.trials = Trials(Choice(**state["trials"][0]), state["trials"][1])
