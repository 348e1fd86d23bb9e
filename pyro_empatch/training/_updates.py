"""From gradients to new weights: the optimiser, its schedule, the prior's decay and clipping."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..guide import EnsemblePatchGuide
from ..network._selection import Weight
from ._objectives import DirectObjective, Objective

_GAIN_LR = 1e-3
_SLOWEST_PATCH = 0.3
_PATCH_TRAVEL = 3.5

OptimizerOption = Optimizer | Callable[[list[dict[str, Any]]], Optimizer] | None
SchedulerOption = (
    LRScheduler | Callable[[Optimizer], LRScheduler] | Literal["auto", "cosine"] | None
)


def default_patch_lr(lr: float, steps: int) -> float:
    """The rate of a patch that is slowed as a whole.

    Adam moves a weight about one rate a step. A run that is short, or whose rate is low, could
    not narrow the patch anyway, and needs the full rate to fit it. ``steps`` is 0 if unknown.
    """
    return min(lr, max(_SLOWEST_PATCH * lr, _PATCH_TRAVEL / steps if steps else 0))


def _slowed(
    weights: dict[str, Weight], guide: Any, lr: float, steps: int
) -> tuple[set[Tensor], float]:
    """What learns more slowly by default, and how fast: training pulls the components together.

    Drawn per example, the gains alone can hold the spread. They are about 1 in any network, so
    one rate serves. A gain that starts at zero has no spread to keep, and far to go.
    """
    gains = [weights[name] for name in guide._patch if weights[name].role == "gain"]
    if gains and guide.per_example:
        return {guide._locs[gain.name] for gain in gains if gain.value.any()}, min(lr, _GAIN_LR)
    return _patch_of(guide), default_patch_lr(lr, steps)


class Updater:
    def __init__(
        self,
        objective: Objective,
        guide: Any,
        *,
        lr: float,
        steps: int,
        patch_lr: float | None,
        optimizer: OptimizerOption,
        scheduler: SchedulerOption,
        scheduler_interval: str,
        clip_norm: float | None,
        own_optima: bool,
    ) -> None:
        self.parameters = list(objective.parameters())
        if not self.parameters:
            raise ValueError("Nothing in the model or guide can be trained.")
        self._objective, self._clip_norm = objective, clip_norm
        # Adam's own weight decay is the prior's gradient, at no cost; but it comes after clipping.
        self._decays_itself = optimizer is None and clip_norm is None
        apart = set() if patch_lr is None else _patch_of(guide)
        if patch_lr is None and optimizer is None and _has_backbone(objective, guide):
            apart, patch_lr = _slowed(objective.weights, guide, lr, steps)
        groups = self._groups(apart, patch_lr)
        if optimizer is None:
            fused = all(p.device.type in ("cpu", "cuda") for p in self.parameters)
            # A component that is drawn once in K steps and must reach its own optimum gets there
            # sooner if Adam forgets its first, large gradients sooner.
            betas = (0.9, 0.99 if own_optima else 0.999)
            self.optimizer: Optimizer = torch.optim.Adam(groups, lr, betas, fused=fused)
        else:
            self.optimizer = optimizer if isinstance(optimizer, Optimizer) else optimizer(groups)
            self._check_covers(guide)
        if scheduler == "auto":
            scheduler = "cosine" if optimizer is None else None
        if isinstance(scheduler, str) and scheduler != "cosine":
            raise ValueError(f"scheduler must be 'cosine', None or a scheduler, not {scheduler!r}.")
        if scheduler_interval not in ("step", "epoch"):
            raise ValueError(
                f"scheduler_interval is 'step' or 'epoch', not {scheduler_interval!r}."
            )
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._cosine = scheduler == "cosine"
        self.scheduler: Any = None
        if scheduler is not None and not isinstance(scheduler, str):
            self.scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler
        self._on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        self._each_step = scheduler_interval == "step" and not self._on_plateau

    def _groups(self, apart: set[Tensor], rate: float | None) -> list[dict[str, Any]]:
        """The optimiser's parameter groups, with those in ``apart`` at their own ``rate``."""
        decayed = set(self._objective.decayed) if self._decays_itself else set()
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p not in decayed and p not in apart]},
            {
                "params": [p for p in self.parameters if p in decayed],
                "weight_decay": self._objective.decay,
            },
            {"params": [p for p in self.parameters if p in apart], "lr": rate},
        ]
        return [group for group in groups if group["params"]]

    def _check_covers(self, guide: Any) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError("optimizer must be a torch optimiser, or a function that makes one.")
        held = {p for group in self.optimizer.param_groups for p in group["params"]}
        if isinstance(guide, nn.Module) and not any(p in held for p in guide.parameters()):
            raise ValueError(
                "The optimiser holds none of the guide's parameters, so the patch would not train. "
                "Pass a function instead: optimizer=lambda params: torch.optim.SGD(params, ...)."
            )

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, progress: float) -> float:
        """Update the weights, and return the rate used. ``progress`` runs from 0 to 1."""
        if self._objective.decayed and not self._decays_itself:
            self._add_decay(self._objective.decayed)
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        if self._cosine:
            factor = (1 + math.cos(math.pi * progress)) / 2
            for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
                group["lr"] = peak * factor
        lr = self.lr
        self.optimizer.step()
        if self.scheduler is not None and self._each_step:
            self.scheduler.step()
        return lr

    def end_epoch(self, score: float) -> None:
        if self.scheduler is not None and not self._each_step:
            self.scheduler.step(*([score] if self._on_plateau else []))

    @torch.no_grad()
    def _add_decay(self, weights: list[Tensor]) -> None:
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        grads: Any = [weight.grad for weight in weights]
        torch._foreach_add_(grads, weights, alpha=self._objective.decay)


def _patch_of(guide: Any) -> set[Tensor]:
    if isinstance(guide, EnsemblePatchGuide):
        return {guide._locs[name] for name in guide._patch}
    return set(guide.parameters()) if isinstance(guide, nn.Module) else set()


def _has_backbone(objective: Objective, guide: Any) -> TypeGuard[DirectObjective]:
    """Whether a mixture trains beside a lifted network's other weights."""
    if not isinstance(objective, DirectObjective) or guide.num_components == 1:
        return False
    return bool(objective.decayed) or len(guide._patch) < len(guide._locs)
