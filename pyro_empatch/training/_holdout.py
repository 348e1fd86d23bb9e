"""Set the spread and the temperature from rows that training never sees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import TypeVar

import torch

from .._data import Batches, Data, Shard, digest, from_each_process, hold_out
from .._fits import Fit, HeldOut, batches_for
from .._guide import NARROWEST
from .._model import with_targets
from ._checkpoint import randomness_kept
from ._identity import identity_of
from ._options import Options

_FEWEST, _MOST = 50, 1000
_GAP = 0.42
"""The share of the held-out loss that a well regularised run's own rows lack by its end."""
_SLOPE, _WIDEST, _LARGEST = 3.0, 2.5, 0.6
_WARMED, _SETTLED = 0.35, 0.8
"""Noise slows the start of a run, and at its end the rate is too low to learn to bear more."""
_CHECKS, _CHECK_DRAWS = 12, 2
_BUDGET = 0.05
T = TypeVar("T")


@dataclass
class Holdout:
    """``name`` tells these rows from others, so that a later fit can hold them out again.

    ``nll`` follows the training loss, and ``excess`` the gap beyond the usual one.
    """

    fit: Fit
    batches: Batches
    name: str
    shard: Shard
    nll: float | None = None
    excess: float = 0.0
    _every: float = math.inf
    _warms: bool = False

    @property
    def steers(self) -> bool:
        return self.fit.components is not None and self.fit.components.spread is not None

    def plan(self, epochs: int, rows: float, *, may_stop: bool, begun: bool) -> None:
        """Spend about a twentieth of the run on checks. A pass costs a third of a step."""
        cost = _CHECK_DRAWS * (self.batches.num_rows or _MOST) / 3
        self._every = _SETTLED / int(min(max(_BUDGET * epochs * rows / cost, 3), _CHECKS))
        self._every = min(self._every, 1 / epochs) if may_stop else self._every
        self._warms = not may_stop and epochs > 1
        if (components := self.fit.components) is not None and components.spread is not None:
            components.spread = components.spread._replace(rows=self.name)
            if self._warms and not begun:
                self._move_to(NARROWEST)

    def follow(self, nll: float, before: float, after: float) -> bool:
        """Note a step's loss, and the run's progress around it. True if a check is due."""
        share = min(4 * (after - before) / self._every, 1)
        self.nll = nll if self.nll is None else self.nll + share * (nll - self.nll)
        crossed = int(before / self._every + 1e-9) < int(after / self._every + 1e-9)
        return self.steers and crossed and before < _SETTLED and after < 1

    def steer(self, progress: float) -> None:
        """Widen the mixture if the run overfits more than is usual by now, or narrow it."""
        assert self.fit.lifted is not None and self.nll is not None
        held = self._measure(HeldOut.single_nll, _CHECK_DRAWS)
        if self.fit.lifted.likelihood.tempers == "logits":
            gap = max(1 - self.nll / max(held, 1e-9), 0)
        else:  # The same for a normal's squared errors.
            gap = 1 - 1 / max(1 + 2 * (held - self.nll), 1)
        self.excess = (self.excess + gap - _GAP * progress) / 2
        usual = min(progress / _WARMED, 1) if self._warms else 1
        self._move_to(min(max(usual + _SLOPE * self.excess, NARROWEST), _WIDEST))

    def _move_to(self, multiple: float) -> None:
        """Factors are measured, since training narrows them. Other sites have no natural unit."""
        components = self.fit.components
        assert components is not None and components.spread is not None
        (level, start, _), names = components.spread, components.carriers()
        if components.sites[names[0]].role == "factor":
            means = torch.cat([components.learned()[n].detach().flatten(1) for n in names], 1)
            level = float(components.mixture.moments(means)[1].mean().sqrt()) or level
        wanted = min(start * multiple, max(start, _LARGEST))
        components.rescale(wanted / level, names)
        components.spread = components.spread._replace(level=wanted)

    def finish(self) -> None:
        assert self.fit.lifted is not None
        self.fit.lifted.likelihood.temperature.fill_(
            self._measure(lambda rows: rows.likeliest()[0], None)
        )

    def inspect(self) -> tuple[bool, float]:
        """Whether the network may have been fitted to these rows, and how many targets count."""
        share, count = self._measure(HeldOut.recognised, 1)
        return share > 0.75, count

    def _measure(self, question: Callable[[HeldOut], T], draws: int | None) -> T:
        with randomness_kept(self.batches.generator, seed=0), torch.no_grad():
            answer = question(HeldOut(self.fit, self.batches, draws))
        return from_each_process(answer, self.shard)[0]


def split(fit: Fit, data: Data, options: Options, shard: Shard) -> tuple[Data, Holdout | None]:
    """The data to train on, and what ``holdout`` asks for."""
    option, lifted = options.holdout, fit.lifted
    automatic = isinstance(option, str)
    spread = None if fit.components is None else fit.components.spread
    if option is None or (isinstance(option, Real) and option == 0):
        return data, None
    if lifted is None or not lifted.likelihood.tempers:
        if automatic:
            return data, None
        raise TypeError("holdout needs a lifted model whose likelihood says what it `tempers`.")
    if not automatic and not isinstance(option, Real):
        if isinstance(option, Iterator):
            raise ValueError("holdout is read many times. Pass a DataLoader or a list of batches.")
        batches = batches_for(fit, option, options.batch_size)
        return data, _with_targets(Holdout(fit, batches, identity_of(batches), shard))
    rows = lifted.num_data
    count = min(rows // 10, int(3 * math.sqrt(rows)), _MOST) if automatic else int(option * rows)
    if automatic and (spread is None or options.resamples or count < _FEWEST):
        return data, None
    parts = hold_out(data, with_targets(fit.model, fit.columns), rows, max(count, 1))
    if parts is None or options.bootstrap:
        if automatic:
            return data, None
        raise ValueError(
            "A share of the rows can be held out only of tensors, or of a DataLoader that reads "
            "a data set's rows alike, and not with bootstrap=True. Pass holdout=(x, y) instead."
        )
    held = Holdout(fit, batches_for(fit, parts[1], options.batch_size), "", shard)
    with randomness_kept(held.batches.generator, seed=0):
        held = replace(held, name=digest([batch.args[1] for batch in held.batches.epoch()]))
    if not automatic:
        return parts[0], _with_targets(held)
    (familiar, targets), again = held.inspect(), spread is not None and spread.rows == held.name
    return (data, None) if targets < _FEWEST / 2 or (familiar and not again) else (parts[0], held)


def _with_targets(held: Holdout) -> Holdout:
    if not held.inspect()[1]:
        raise ValueError("Every target of the held-out rows is missing. Hold out others.")
    return held
