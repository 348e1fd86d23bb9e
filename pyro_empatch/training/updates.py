"""From gradients to new weights: the optimiser, its schedule, the prior's decay and clipping."""

import copy
import math
import warnings
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._core.foreign import add_each
from ..prediction.fit import Fit, Settings
from .objective import Objective
from .options import Groups, Options

_DEFAULT_LR = 1e-2
_FALL = 0.2
_SCHEDULES = {
    "auto": lambda progress: min((1 - progress) / _FALL, 1),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
"""The factor on the rate. The average gains from steps at a constant one, which keep exploring."""


class Updater:
    def __init__(self, objective: Objective, fit: Fit, options: Options) -> None:
        self.parameters = list(objective.parameters())
        if not self.parameters:
            raise ValueError("Nothing in the model or guide can be trained.")
        self._objective, self._clip_norm = objective, options.clip_norm
        optimizer, scheduler = options.optimizer, options.scheduler
        # Adam's own weight decay is the prior's gradient, at no cost; but it comes after clipping.
        self._decays_itself = optimizer is None and options.clip_norm is None
        groups = self._groups(fit, options.patch_lr)
        if optimizer is None:
            fused = all(
                p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in self.parameters
            )
            # A component that is drawn once in K steps and must reach its own optimum gets there
            # sooner if Adam forgets its first, large gradients sooner.
            betas = (0.9, 0.99 if options.resamples and not fit.guide.per_example else 0.999)
            lr = _DEFAULT_LR if options.lr is None else options.lr
            self.optimizer: Optimizer = torch.optim.Adam(groups, lr, betas, fused=fused)
        else:
            self.optimizer = optimizer if isinstance(optimizer, Optimizer) else optimizer(groups)
            self._check_covers(fit.guide)
        self._schedule = _SCHEDULES[scheduler] if isinstance(scheduler, str) else None
        self.scheduler: LRScheduler | None = None
        self._ratios: list[float] = []
        if scheduler is not None and not isinstance(scheduler, str):
            before = [float(group["lr"]) for group in self.optimizer.param_groups]
            self.scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler
            after = {float(group["lr"]) for group in self.optimizer.param_groups}
            if options.patch_lr is not None and len(after) == 1 and before[0]:
                # It has overwritten every group's rate, as OneCycleLR does.
                self._ratios = [rate / before[0] for rate in before]
        on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        self._each_step = options.scheduler_interval == "step" and not on_plateau

    @cached_property
    def _centres(self) -> dict[Tensor, Tensor]:
        """The priors' centres, read at the first step, when any checkpoint has been loaded."""
        return self._objective.centres()

    def _groups(self, fit: Fit, patch_lr: float | None) -> Groups:
        """The optimiser's parameter groups: those that it decays, the patch, and the rest."""
        patch: set[Tensor] = set()
        if patch_lr is not None and (components := fit.components) is not None:
            patch = {components.learned()[k] for k in (*components.patch, *components.shared)}
        elif patch_lr is not None and isinstance(fit.guide, nn.Module):
            patch = set(fit.guide.parameters())
        decayed = set(self._objective.decayed) if self._decays_itself else set()
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for parameter in self.parameters:
            groups.setdefault((parameter in patch, parameter in decayed), []).append(parameter)
        decay = {"weight_decay": self._objective.decay}
        return [
            {"params": members} | ({"lr": patch_lr} if apart else {}) | (decay if decays else {})
            for (apart, decays), members in sorted(groups.items())
        ]

    def _check_covers(self, guide: object) -> None:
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

    def state(self) -> Settings:
        """The live state of the optimiser and of any scheduler."""
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler}

    def load(self, state: Settings) -> None:
        """Take a copy of ``state``. Fused Adam needs it in each parameter's own memory layout."""
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if self.scheduler is not None:
            self.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        for parameter, moments in self.optimizer.state.items():
            for key, value in moments.items():
                if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                    moments[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, progress: float) -> float:
        """Update the weights, and return the rate used. ``progress`` runs from 0 to 1."""
        if self._centres or not self._decays_itself:
            self._add_decay()
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        # The optimiser keeps its own rates, for a callback to change or a later run to use.
        factor = 1 if self._schedule is None else self._schedule(progress)
        groups = self.optimizer.param_groups
        factors = [factor * ratio for ratio in self._ratios or [1] * len(groups)]
        scaled = [
            (g, g["lr"], f) for g, f in zip(groups, factors, strict=False) if f != 1 and g["lr"]
        ]
        try:
            for group, rate, each in scaled:
                group["lr"] = rate * each
            lr = self.lr
            self.optimizer.step()
        finally:
            for group, rate, _ in scaled:
                group["lr"] = rate
        if self.scheduler is not None and self._each_step:
            self.scheduler.step()
        return lr

    def skip(self, epochs: int, steps: int) -> None:
        """Move a scheduler past so many epochs of so many steps, which have been trained."""
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings(action="ignore"):  # The optimiser has not stepped yet.
                for _ in range(epochs * steps if self._each_step else epochs):
                    self.scheduler.step()

    def end_epoch(self, score: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score)
        elif self.scheduler is not None and not self._each_step:
            self.scheduler.step()

    @torch.no_grad()
    def _add_decay(self) -> None:
        """The prior's gradient, decay · (w − centre), less the part that Adam adds itself."""
        weights = [weight for weight in self._objective.decayed if weight.requires_grad]
        decay = self._objective.decay
        if weights and not self._decays_itself:
            for weight in weights:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            add_each([w.grad for w in weights if w.grad is not None], weights, decay)
        pairs = [(w.grad, c) for w, c in self._centres.items() if w.grad is not None]
        if pairs:
            add_each([grad for grad, _ in pairs], [centre for _, centre in pairs], -decay)
