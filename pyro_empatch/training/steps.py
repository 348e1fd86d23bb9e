"""One epoch's steps, on one process or several."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core.batches import Arguments, Batch, Batches, first_rows
from .._core.foreign import norms
from .._core.processes import Shard, from_each_process, randomness_kept
from .._core.tensors import Data, digest
from .._program.calling import placement_of
from ..network.layers import module_mode, remeasure
from ..network.lifted import LiftedModel
from ..network.settings import has_free_shape
from ..prediction.fit import Fit
from .average import NORM_BATCHES, Average, measure_statistics, needs_own_statistics, tracking_norms
from .checkpoint import Backup
from .holdout import Split
from .objective import Objective
from .options import Options
from .team import Team
from .updates import Updater

PROBE_ROWS = 256


class Trained(NamedTuple):
    """An epoch's mean ``loss`` and ``nll``, its first rate, its rows, and the first few of them."""

    loss: float
    nll: float
    lr: float
    rows: float
    probe: Batches


class Stepper:
    """Takes a run's steps. ``state`` is all that they change, and ``good`` its last sound copy."""

    def __init__(
        self,
        fit: Fit,
        options: Options,
        objective: Objective,
        shard: Shard,
        seed: int,
        varied: bool,
    ) -> None:
        self.fit, self.options, self.objective = fit, options, objective
        self.seed, self.updater = seed, Updater(objective, fit, options)
        self.team = team = Team(shard, self.updater.parameters[0].device)
        module = fit.model if isinstance(fit.model, nn.Module) else nn.Module()
        owners = [module, *[fit.guide] * isinstance(fit.guide, nn.Module)]
        buffers = (
            b for owner in owners for name, b in owner.named_buffers() if not has_free_shape(name)
        )
        self.state = [*self.updater.parameters, *buffers]
        self.good, self._place = Backup(self.state), placement_of(fit.model)
        self._frozen = [] if fit.lifted is None else fit.lifted.bind().frozen_norms()
        team.start_alike(dict.fromkeys([*self.state, *module.parameters()]), seed)
        self._wrapped = team.wrap(objective)
        self._call: Callable[..., Data] = self._wrapped
        if options.compile:  # Tensors come in few batch sizes, whatever was compiled before.
            self._call = torch.compile(self._wrapped, dynamic=None if varied else False)

    def epoch(
        self, split: Split, number: int, average: Average | None, advance: Callable[[int], object]
    ) -> Trained:
        batches, epochs, lifted = split.train, self.options.epochs or 1, self.fit.lifted
        totals, seen, largest, lr = (
            self.updater.parameters[0].new_zeros(2, dtype=torch.float32),
            0.0,
            0.0,
            0.0,
        )
        done, steps, first = 0, len(batches), list[Batch]()
        for layer in self._frozen:
            layer.eval()
        for group in _in_groups(batches.epoch(number, self.seed), self.options.accumulate):
            rows = sum(batch.even_size for batch in group)
            largest = max(largest, rows)
            losses = self._gradients(split, group, rows)
            if done == 0 or losses.is_cpu:  # An accelerator is not waited for in a step.
                self._require_finite(losses, number)
            if done == 0:
                self.good.keep()  # These weights have just given a finite loss.
            if seen < PROBE_ROWS * self.team.shard.size:
                first += group
            # A stream has no length, but a lifted model knows its rows.
            part = done / steps if steps else min(seen / lifted.num_data, 0.999) if lifted else 0
            rate = self.updater.step((number + part) / epochs)
            if average is not None:
                average.step()
            lr = rate if done == 0 else lr
            totals = totals.add(losses, alpha=rows)
            seen, done = seen + rows, done + len(group)
            advance(len(group))
        self._require_finite(totals, number)
        loss, nll = (totals / seen).tolist()
        if batches.num_rows is None and lifted is not None and not split.carved:
            check_num_data(lifted, round(seen), slack=round(largest))
        sizes = norms([parameter.detach() for parameter in self.updater.parameters])
        if not torch.stack([size.to(totals) for size in sizes]).isfinite().all():
            self._give_up("The weights became NaN or infinite", number)
        if not math.isfinite(penalty := self.objective.left_out()):
            self._give_up(f"The prior's part of the loss became non-finite ({penalty})", number)
        self._share_statistics()
        probe = first_rows(first, PROBE_ROWS)
        return Trained(loss + penalty, nll, lr, seen, probe)

    def measure_norms(self, split: Split, probe: Batches) -> None:
        """Measure the running statistics again, for the weights and the spread as they are now."""

        def run(batch: Batch) -> None:
            with self._precision():
                self.objective(*self._inputs(split, batch))

        batches = probe if split.train.is_one_shot else split.train
        with randomness_kept(batches.generator, self.seed + self.team.shard.rank):
            if layers := tracking_norms(self.fit.module):
                some = itertools.islice(batches.epoch(0, self.seed), NORM_BATCHES)
                remeasure(layers, ((batch.size, partial(run, batch)) for batch in some))
                self._share_statistics()

    def measure_components(self, split: Split, probe: Batches) -> None:
        """Give each component statistics of its own, if it trained under them."""
        lifted, batches = self.fit.lifted, probe if split.train.is_one_shot else split.train
        if lifted is not None and needs_own_statistics(self.fit):
            with randomness_kept(batches.generator):
                tables = measure_statistics(
                    lifted, self.fit.guide, batches, self.seed, self._frozen
                )
            self.team.agree(tables.values())

    def _share_statistics(self) -> None:
        if self.team.shard.size > 1 and self.fit.lifted is not None:
            self.team.agree(t for layer in tracking_norms(self.fit.module) for t in layer.buffers())

    def probe(self, split: Split) -> tuple[str, list[float]]:
        """A name for the first batch and its device, and its loss and data term for one draw."""
        batches, found = split.train, ("", list[float]())
        if batches.num_rows is not None or isinstance(getattr(batches, "loader", None), list):
            unchanged = module_mode(self.fit.model, training=False)
            with randomness_kept(batches.generator, 0), torch.no_grad(), unchanged:
                batch = next(batches.epoch())
                losses = self.objective(*self._inputs(split, batch))
            name = f"{digest(batch.args)} {losses[0].device.type} {torch.__version__}"
            found = name, [float(each) for each in losses]
        return from_each_process(found, self.team.shard)[0]

    def _gradients(self, split: Split, group: list[Batch], rows: float) -> Tensor:
        """Accumulate one step's gradients, and return its loss and data term."""
        self.updater.clear()
        found = []
        for batch in group:
            if split.train.args is None:
                self.objective.check(batch.args)
            with self.team.holding_gradients(self._wrapped, batch is not group[-1]):
                with self._precision():
                    loss, nll = self._call(*self._inputs(split, batch))
                share = batch.size / rows
                self.team.backward(loss if share == 1 else loss * share)
            found.append(torch.stack([loss.detach(), nll.to(loss)]) * share)
        self.team.agree([losses := sum(found[1:], found[0])])
        return losses

    def _require_finite(self, losses: Tensor, number: int) -> None:
        if not math.isfinite(loss := losses[0].item()):
            self._give_up(f"The loss became non-finite ({loss})", number)

    def _inputs(self, split: Split, batch: Batch) -> tuple[Arguments, Data]:
        """The batch on the network's device, and its row numbers. Targets keep their precision."""
        args, rows = batch.args, batch.rows
        if self.options.bootstrap and split.numbers is not None:
            assert rows is not None
            split.numbers = split.numbers.to(rows.device)
            rows = split.numbers[rows]
        if self.fit.lifted is None:
            return self._place(args), rows
        return (self._place(args[0]), self._place.precise(args[1])), rows

    def _precision(self) -> AbstractContextManager[object]:
        if self.options.autocast is None:
            return nullcontext()
        return torch.autocast(self.updater.parameters[0].device.type, self.options.autocast)

    def _give_up(self, cause: str, number: int) -> None:
        self.good.restore()
        raise FloatingPointError(
            f"{cause} in epoch {number + 1}, so training stopped. The model and guide "
            "are back in their last good state. Lower lr, set clip_norm, or standardise the data."
        )


def check_num_data(model: LiftedModel, num_rows: int, slack: int = 0) -> None:
    """Raise unless ``num_data`` is the number of rows, less a stream's dropped ``slack``."""
    if not num_rows <= model.num_data <= num_rows + slack:
        raise ValueError(
            f"The model was lifted with num_data={model.num_data}, but the data have {num_rows} "
            f"rows, so the prior would get the wrong weight. Lift it with num_data={num_rows}, "
            f"or go on from this fit by setting model.num_data = {num_rows}. To weaken or "
            "strengthen the prior, use prior_scale."
        )


def _in_groups(batches: Iterator[Batch], size: int) -> Iterator[list[Batch]]:
    while group := list(itertools.islice(batches, size)):
        yield group
