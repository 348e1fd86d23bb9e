"""The learning rate's schedule, applied to the steps of optimisers that belong to someone else."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

Schedule = Literal["auto", "fall", "cosine", None]
_FALL = 0.2
"""The share of a run over which a constant rate falls to zero."""


def rate_factor(schedule: Schedule, progress: float) -> float:
    """The factor on the learning rate, where ``progress`` runs from 0 to just below 1."""
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return min((1 - progress) / _FALL, 1.0) if schedule == "fall" else 1.0


class StepHooks:
    """Follows the steps of whichever torch optimisers hold some of the ``parameters``.

    ``pyro.optim`` has an optimiser for each tensor, so one step lasts until some optimiser is
    called again, or until ``settle``. ``before`` a step gives the factor on its rate, and ``after``
    it the weights are as it left them. Between steps, each optimiser has its own rate.

    With ``defers``, no factor is applied once a rate turns out to be ``scheduled`` by its owner.
    ``lr`` is the rate that was last used.
    """

    def __init__(
        self,
        parameters: Callable[[], Collection[Tensor]],
        after: Callable[[], None],
        before: Callable[[], float] = lambda: 1.0,
        *,
        defers: bool = False,
    ) -> None:
        self._parameters, self._before, self._after = parameters, before, after
        self.defers, self.scheduled, self.lr = defers, False, math.nan
        self._rates: dict[Optimizer, list[object] | None] = {}
        self._stepped: set[Optimizer] = set()
        self._factor, self._depth = 1.0, 0
        self._scaled: list[tuple[dict[str, object], float, float]] = []

    @contextmanager
    def attached(self, optimizer: Optimizer | None = None) -> Iterator[None]:
        """Follow that ``optimizer`` for the block, or else every one."""
        if optimizer is None:
            before = register_optimizer_step_pre_hook(self._enter)
            after = register_optimizer_step_post_hook(self._leave)
        else:
            before = optimizer.register_step_pre_hook(self._enter)
            after = optimizer.register_step_post_hook(self._leave)
        try:
            with before, after:
                yield
        finally:
            self._depth = 0
            self._restore_rates()
        self.settle()

    def settle(self) -> None:
        """End the step that is under way."""
        if self._stepped:
            self._stepped.clear()
            self._after()

    def _follows(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._rates:
            ours = set(self._parameters())
            holds = any(p in ours for group in optimizer.param_groups for p in group["params"])
            self._rates[optimizer] = _own_rates(optimizer) if holds else None
        return self._rates[optimizer] is not None

    def _enter(self, optimizer: Optimizer, *_: object) -> None:
        if not self._follows(optimizer):
            return
        self._depth += 1
        if self._depth > 1:  # One optimiser calls another, or its base class.
            return
        if optimizer in self._stepped:
            self.settle()
        if not self._stepped:
            self._factor = self._before()
        self._stepped.add(optimizer)
        groups = optimizer.param_groups
        if self.defers and not self.scheduled:  # Torch's schedulers leave "initial_lr" behind.
            changed = _own_rates(optimizer) != self._rates[optimizer]
            self.scheduled = changed or "initial_lr" in groups[0]
        applies = self._factor != 1 and not self.scheduled
        for group in groups:
            if applies and (rate := group.get("lr")) is not None:
                group["lr"] = rate * self._factor
                self._scaled.append((group, rate, group["lr"]))
        self.lr = groups[0].get("lr") or 0.0

    def _leave(self, optimizer: Optimizer, *_: object) -> None:
        if self._follows(optimizer):
            self._depth -= 1
            if not self._depth:
                self._restore_rates()

    def _restore_rates(self) -> None:
        for group, rate, scaled in self._scaled:
            now = group["lr"]  # Pyro's ClippedAdam decays it during the step.
            unchanged = now is scaled or (isinstance(now, float) and now == scaled)
            group["lr"] = rate if unchanged else now / self._factor  # type: ignore[operator]
        self._scaled.clear()


def _own_rates(optimizer: Optimizer) -> list[object]:
    """Each group's rate. One that is a tensor is not read, since that would wait for its device."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [None if isinstance(rate, Tensor) else rate for rate in rates]
