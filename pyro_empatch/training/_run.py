"""The training loop."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from .._data.batches import Batch, Batches, LoaderBatches
from .._data.processes import from_each_process
from .._data.seeding import seeded
from ..network import LiftedModel
from ..network._calling import Model, placement_of
from ..network._modes import module_mode
from ._backup import Backup
from ._checkpoint import Checkpoint, random_state, set_random_state
from ._history import Epoch, History
from ._objectives import Objective
from ._parallel import Team
from ._statistics import measure_statistics, needs_own_statistics
from ._updates import Updater


@dataclass
class Run:
    model: Model
    guide: Any
    batches: Batches
    objective: Objective
    updater: Updater
    team: Team
    seed: int
    epochs: int
    accumulate: int
    autocast: torch.dtype | None
    compile: bool
    validate: Callable[[], dict[str, float]] | None
    patience: int | None
    callbacks: Sequence[Callable[[Epoch], Any]]
    checkpoint: Checkpoint | None
    checkpoint_every: int
    history: History = field(default_factory=History)

    def __post_init__(self) -> None:
        self._place = placement_of(self.model)
        self._generator = getattr(getattr(self.batches, "loader", None), "generator", None)
        modules = [self.model] if isinstance(self.model, nn.Module) else []
        self._buffers = [buffer for module in modules for buffer in module.buffers()]
        state = [*self.updater.parameters, *self._buffers]
        self._good, self._best = Backup(state), Backup(state)
        frozen = [p for module in modules for p in module.parameters()]
        self.team.start_alike(dict.fromkeys([*state, *frozen]), self.seed)
        self._resume()
        self._wrapped = self.team.wrap(self.objective)
        self._call = torch.compile(self._wrapped) if self.compile else self._wrapped

    def train(self, progress: bool) -> History:
        from tqdm.auto import tqdm

        history, steps = self.history, len(self.batches)
        bar = tqdm(
            total=self.epochs * steps or None,
            initial=len(history) * steps,
            unit="batch",
            disable=not (progress and self.team.leads),
        )
        try:
            self._good.keep()
            with torch.enable_grad(), module_mode(self.model, training=True):
                while len(history) < self.epochs and not history.stopped_early:
                    self._epoch(len(history), bar)
                    self._end_epoch(len(history) - 1)
                    if not bar.disable:
                        shown = {"epoch": len(history), "nll": history.nll[-1]}
                        if history.validation:
                            shown["val_nll"] = history.validation[-1]["nll"]
                        bar.set_postfix(shown, refresh=False)
            self._require_finite_weights()
            if self.patience is not None:
                self._best.restore()
            self._measure_statistics()
        finally:
            bar.close()
            self._good.close()
            self._best.close()
        return history

    def _epoch(self, number: int, bar: Any) -> None:
        total_loss = total_nll = seen = largest = lr = 0.0
        done = 0
        steps = len(self.batches)
        for group in _in_groups(self.batches.epoch(number, self.seed), self.accumulate):
            rows = sum(batch.even_size for batch in group)
            largest = max(largest, rows)
            loss, nll = self._gradients(group, rows)
            if done == 0:
                self._good.keep()  # These weights have just given a finite loss.
            rate = self.updater.step((number + (done / steps if steps else 0)) / self.epochs)
            lr = rate if done == 0 else lr
            total_loss, total_nll = total_loss + loss * rows, total_nll + nll * rows
            seen, done = seen + rows, done + len(group)
            bar.update(len(group))
        model = self.model
        if self.batches.num_rows is None and isinstance(model, LiftedModel):
            check_num_data(model, round(seen), slack=round(largest))
        self.history.loss.append(total_loss / seen + self.objective.left_out())
        self.history.nll.append(total_nll / seen)
        self.history.lr.append(lr)

    def _gradients(self, group: list[Batch], rows: float) -> tuple[float, float]:
        """Accumulate one step's gradients, and return its loss and data term."""
        self.updater.clear()
        loss_value = nll_value = 0.0
        for batch in group:
            if isinstance(self.batches, LoaderBatches):
                self.objective.check(batch.args)
            with self.team.holding_gradients(self._wrapped, batch is not group[-1]):
                with self._precision():
                    loss, nll = self._call(self._place(batch.args), batch.rows)
                share = batch.size / rows
                (loss if share == 1 else loss * share).backward()
            loss_value += share * loss.item()
            nll_value += share * nll.item()
        loss_value, nll_value = self.team.mean(loss_value, nll_value)
        if not math.isfinite(loss_value):
            self._give_up(f"The loss became non-finite ({loss_value})")
        return loss_value, nll_value

    def _precision(self) -> Any:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.updater.parameters[0].device.type, self.autocast)

    def _give_up(self, cause: str) -> None:
        self._good.restore()
        self.updater.clear()
        raise FloatingPointError(
            f"{cause} in epoch {len(self.history) + 1}, so training stopped. The model and guide "
            "are back in their last good state. Lower lr, set clip_norm, or standardise the data."
        )

    def _require_finite_weights(self) -> None:
        weights = [parameter.detach() for parameter in self.updater.parameters]
        if (
            not torch.stack([n.float().cpu() for n in torch._foreach_norm(weights)])
            .isfinite()
            .all()
        ):
            self._give_up("The weights became NaN or infinite")

    def _end_epoch(self, number: int) -> None:
        history = self.history
        if isinstance(self.model, LiftedModel):
            self.team.agree(self.model.net.get_buffer(name) for name in self.model._statistics)
        score = history.loss[-1]
        if self.validate is not None:
            self._require_finite_weights()
            self._measure_statistics()
            with seeded(self.seed):  # The same draws each epoch, and none taken from training.
                history.validation.append(self.validate())
            score = history.validation[-1]["nll"]
            if history.best_epoch is None or score < history.validation[history.best_epoch]["nll"]:
                history.best_epoch = number
                if self.patience is not None:
                    self._best.keep()
            elif self.patience is not None and number - history.best_epoch >= self.patience:
                history.stopped_early = True
        self.updater.end_epoch(score)
        if self.callbacks:
            epoch = Epoch(number, self.model, self.guide, self.updater.optimizer, history)
            stop = [callback(epoch) is True for callback in self.callbacks]
            history.stopped_early |= any(from_each_process(any(stop), self.team.shard))
        last = history.stopped_early or len(history) == self.epochs
        if self.checkpoint is not None and (last or len(history) % self.checkpoint_every == 0):
            self._require_finite_weights()
            if self.validate is None:
                self._measure_statistics()
            self._write(self.checkpoint)

    def _measure_statistics(self) -> None:
        if needs_own_statistics(self.model, self.guide):
            assert isinstance(self.model, LiftedModel)
            state = random_state(self._generator)
            measure_statistics(self.model, self.guide, self.batches, self.seed)
            set_random_state(state, self._generator)
            self.team.agree(self.guide._statistics.values())

    def _write(self, checkpoint: Checkpoint) -> None:
        generators = from_each_process(random_state(self._generator), self.team.shard)
        if self.team.leads:
            scheduler = self.updater.scheduler
            checkpoint.write(
                {
                    "history": asdict(self.history),
                    "seed": self.seed,
                    "optimizer": self.updater.optimizer.state_dict(),
                    "scheduler": None if scheduler is None else scheduler.state_dict(),
                    "best": self._best.contents(),
                    "random": generators,
                }
            )
        self.team.wait()

    def _resume(self) -> None:
        state = None if self.checkpoint is None else self.checkpoint.resume()
        if state is not None:
            self.history, self.seed = History(**state["history"]), state["seed"]
            self.updater.optimizer.load_state_dict(state["optimizer"])
            if self.updater.scheduler is not None:
                self.updater.scheduler.load_state_dict(state["scheduler"])
            self._best.adopt(state["best"])
            set_random_state(state["random"][self.team.shard.rank], self._generator)


def check_num_data(model: LiftedModel, num_rows: int, slack: int = 0) -> None:
    """``slack`` allows for a stream that drops its last, short batch."""
    if not num_rows <= model.num_data <= num_rows + slack:
        raise ValueError(
            f"The model was lifted with num_data={model.num_data}, but the data have {num_rows} "
            f"rows, so the prior would get the wrong weight. Lift it with num_data={num_rows}; "
            "to weaken or strengthen the prior, use prior_scale."
        )


def _in_groups(batches: Iterator[Batch], size: int) -> Iterator[list[Batch]]:
    while group := list(itertools.islice(batches, size)):
        yield group
