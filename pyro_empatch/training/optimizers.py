"""``fit``'s optimiser, and any scheduler that its user gave."""

import copy
import warnings

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._core.file import Settings
from ..prediction.fit import Fit
from .objective import Objective
from .options import Groups, Options

_DEFAULT_LR = 1e-2


def make_optimizer(objective: Objective, fit: Fit, options: Options) -> Optimizer:
    """Adam, or the user's optimiser once it is seen to hold the guide's parameters."""
    parameters = list(objective.parameters())
    if not parameters:
        raise ValueError("Nothing in the model or guide can be trained.")
    groups, given = _groups(objective, fit, options), options.optimizer
    if given is None:
        fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in parameters)
        # A component that is drawn once in K steps and must reach its own optimum gets there
        # sooner if Adam forgets its first, large gradients sooner.
        betas = (0.9, 0.99 if options.resamples and not fit.guide.per_example else 0.999)
        lr = _DEFAULT_LR if options.lr is None else options.lr
        return torch.optim.Adam(groups, lr, betas, fused=fused)
    optimizer = given if isinstance(given, Optimizer) else given(groups)
    if not isinstance(optimizer, Optimizer):
        raise TypeError("optimizer must be a torch optimiser, or a function that makes one.")
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if isinstance(fit.guide, nn.Module) and not any(p in held for p in fit.guide.parameters()):
        raise ValueError(
            "The optimiser holds none of the guide's parameters, so the patch would not train. "
            "Pass a function instead: optimizer=lambda params: torch.optim.SGD(params, ...)."
        )
    return optimizer


def _groups(objective: Objective, fit: Fit, options: Options) -> Groups:
    """The optimiser's parameter groups: those that it decays, the patch, and the rest."""
    patch: set[Tensor] = set()
    if options.patch_lr is not None and (components := fit.components) is not None:
        patch = {components.learned()[name] for name in (*components.patch, *components.shared)}
    elif options.patch_lr is not None and isinstance(fit.guide, nn.Module):
        patch = set(fit.guide.parameters())
    decayed = set(objective.decayed) if options.adam_applies_prior else set()
    members: dict[tuple[bool, bool], list[Tensor]] = {}
    for parameter in objective.parameters():
        members.setdefault((parameter in patch, parameter in decayed), []).append(parameter)
    groups: Groups = []
    for (in_patch, decays), parameters in sorted(members.items()):
        groups.append({"params": parameters})
        if in_patch:
            groups[-1]["lr"] = options.patch_lr
        if decays:
            groups[-1]["weight_decay"] = objective.decay
    return groups


class UserScheduler:
    """Steps an optimiser, and the ``scheduler`` that was given to ``fit`` if there is one."""

    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        self.optimizer, given = optimizer, options.scheduler
        self.scheduler: LRScheduler | None = None
        self._ratios: list[float] = []
        if given is not None and not isinstance(given, str):
            before = [float(group["lr"]) for group in optimizer.param_groups]
            self.scheduler = given(optimizer) if callable(given) else given
            after = {float(group["lr"]) for group in optimizer.param_groups}
            if options.patch_lr is not None and len(after) == 1 and before[0]:
                # It has overwritten every group's rate, as OneCycleLR does.
                self._ratios = [rate / before[0] for rate in before]
        on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        self._each_step = options.scheduler_interval == "step" and not on_plateau

    def step_optimizer(self) -> None:
        groups = self.optimizer.param_groups
        scaled = [(g, g["lr"], ratio) for g, ratio in zip(groups, self._ratios, strict=False)]
        try:
            for group, rate, ratio in scaled:
                group["lr"] = rate * ratio
            self.optimizer.step()
        finally:
            for group, rate, _ in scaled:
                group["lr"] = rate
        if self.scheduler is not None and self._each_step:
            self.scheduler.step()

    def end_epoch(self, score: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score)
        elif self.scheduler is not None and not self._each_step:
            self.scheduler.step()

    def skip(self, epochs: int, steps: int) -> None:
        """Move a scheduler past so many epochs of so many steps, which have been trained."""
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings(action="ignore"):  # The optimiser has not stepped yet.
                for _ in range(epochs * steps if self._each_step else epochs):
                    self.scheduler.step()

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
