"""From gradients to new weights: the optimiser, its schedule, the prior's decay and clipping."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._fits import Fit
from .._foreign import add_each
from .._model import bind
from .._network import split_factor
from ._adam import Adam
from ._common import CommonStep
from ._direct import is_reducible
from ._objectives import Objective
from ._options import Groups, Options

_DEFAULT_LR = 1e-2
_GAIN_LR = 1e-3
_APART, _UNSTEERED = 0.02, 0.2
"""The share of the rate at which components that move together learn to differ. With no
held-out rows to steer it, only training can narrow a spread that is too wide."""
_SLOWEST_PATCH = 0.3
_PATCH_TRAVEL = 3.5


def _own_rate(fit: Fit, options: Options, lr: float, steps: int) -> tuple[set[Tensor], float]:
    """What learns at a rate of its own. Training pulls the components together, so slower is wider.

    Drawn per example, the gains alone can hold the spread. They are about 1 in any network,
    so one rate serves. A gain that starts at zero has far to go. Otherwise the whole patch is
    slowed, but not in a run so short that it could not narrow the patch anyway: Adam moves a weight
    about one rate a step. ``steps`` is 0 if unknown.
    """
    components = fit.components
    if components is None:
        apart = options.patch_lr is not None and isinstance(fit.guide, nn.Module)
        return set(fit.guide.parameters() if apart else ()), options.patch_lr or 0
    patch = {name: components.learned()[name] for name in components.patch}
    if options.patch_lr is not None:
        return set(patch.values()), options.patch_lr
    if fit.lifted is None or options.optimizer is not None or not is_reducible(fit):
        return set(), lr
    runner = bind(fit.lifted)
    has_backbone = runner.trainable_points() or len(patch) < len(components.keys)
    if not has_backbone or components.mixture.num_components == 1:
        return set(), lr
    gains = [weight for weight in map(runner.weight, patch) if weight.role == "gain"]
    if gains and components.per_example:
        return {patch[gain.name] for gain in gains if gain.value.any()}, min(lr, _GAIN_LR)
    return set(patch.values()), min(lr, max(_SLOWEST_PATCH * lr, steps and _PATCH_TRAVEL / steps))


def _moves_together(fit: Fit, options: Options) -> dict[str, Tensor]:
    """The patch, if its spread is left to the data and nothing says how its components differ."""
    components = fit.components
    if components is None or components.spread is None or isinstance(options.optimizer, Optimizer):
        return {}
    if all(map(split_factor, components.patch)):
        return {}
    if options.patch_lr is not None or options.resamples or components.density == "mixture":
        return {}
    return {name: components.learned()[name] for name in components.patch}


class Updater:
    def __init__(
        self, objective: Objective, fit: Fit, options: Options, steps: int, steered: bool
    ) -> None:
        self.parameters = list(objective.parameters())
        if not self.parameters:
            raise ValueError("Nothing in the model or guide can be trained.")
        self._objective, self._clip_norm = objective, options.clip_norm
        optimizer, scheduler = options.optimizer, options.scheduler
        lr = _DEFAULT_LR if options.lr is None else options.lr
        # Adam's own weight decay is the prior's gradient, at no cost; but it comes after clipping.
        self._decays_itself = optimizer is None and options.clip_norm is None
        self._common, patch = None, _moves_together(fit, options)
        if patch:
            # A factor's mean would only repeat what its layer's weight learns.
            self._common = CommonStep([m for site, m in patch.items() if not split_factor(site)])
            groups = self._groups(set(patch.values()))
            groups.insert(-1, {"params": [self._common.parameter]})
        else:
            groups = self._groups(*_own_rate(fit, options, lr, steps))
        if optimizer is None:
            fused = all(
                p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in self.parameters
            )
            # A component that is drawn once in K steps and must reach its own optimum gets there
            # sooner if Adam forgets its first, large gradients sooner.
            betas = (0.9, 0.99 if options.resamples and not fit.guide.per_example else 0.999)
            alike = len({(p.device, p.dtype) for p in self.parameters}) == 1
            kind = Adam if fused and alike else torch.optim.Adam
            self.optimizer: Optimizer = kind(groups, lr, betas, fused=fused)
        else:
            self.optimizer = optimizer if isinstance(optimizer, Optimizer) else optimizer(groups)
            self._check_covers(fit.guide)
        if patch:
            self.optimizer.param_groups[-1]["lr"] *= _APART if steered else _UNSTEERED
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self.is_cosine = scheduler == "cosine" or (scheduler == "auto" and optimizer is None)
        self.scheduler: LRScheduler | None = None
        if scheduler is not None and not isinstance(scheduler, str):
            self.scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler
        on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        self._each_step = options.scheduler_interval == "step" and not on_plateau

    @cached_property
    def _centres(self) -> dict[Tensor, Tensor]:
        """Asked for at the first step, when any checkpoint has been loaded."""
        return self._objective.centres()

    def _groups(self, apart: set[Tensor], rate: float | None = None) -> Groups:
        """The optimiser's parameter groups, with those in ``apart`` at their own ``rate``."""
        decayed = set(self._objective.decayed) if self._decays_itself else set()
        groups: Groups = [
            {"params": [p for p in self.parameters if p not in decayed and p not in apart]},
            {
                "params": [p for p in self.parameters if p in decayed],
                "weight_decay": self._objective.decay,
            },
            {"params": [p for p in self.parameters if p in apart]}
            | ({} if rate is None else {"lr": rate}),
        ]
        return [group for group in groups if group["params"]]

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

    def load(self, state: dict[str, object]) -> None:
        """Fused Adam needs its state in each parameter's own memory layout, which a file loses."""
        self.optimizer.load_state_dict(state)
        for parameter, own in self.optimizer.state.items():
            for key, value in own.items():
                if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                    own[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, progress: float) -> float:
        """Update the weights, and return the rate used. ``progress`` runs from 0 to 1."""
        if self._centres or not self._decays_itself:
            self._add_decay()
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        if self.is_cosine:
            factor = (1 + math.cos(math.pi * progress)) / 2
            for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
                group["lr"] = peak * factor
        lr = self.lr
        if self._common is not None:
            self._common.gather()
        self.optimizer.step()
        if self._common is not None:
            self._common.share()
        if self.scheduler is not None and self._each_step:
            self.scheduler.step()
        return lr

    def end_epoch(self, score: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score)
        elif self.scheduler is not None and not self._each_step:
            self.scheduler.step()

    @torch.no_grad()
    def _add_decay(self) -> None:
        """The prior's gradient, decay · (w − centre), less the part that Adam adds itself."""
        weights, decay = self._objective.decayed, self._objective.decay
        if weights and not self._decays_itself:
            for weight in weights:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            add_each([w.grad for w in weights if w.grad is not None], weights, decay)
        pairs = [(w.grad, c) for w, c in self._centres.items() if w.grad is not None]
        if pairs:
            add_each([grad for grad, _ in pairs], [centre for _, centre in pairs], -decay)
