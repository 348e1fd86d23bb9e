"""The methods. Each trains on a task, and gives every draw's logits for any inputs."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_empatch import EnsemblePatchGuide, fit, lift, predict

from .tasks import Setting, Task

MEMBERS = 5


@dataclass
class Trained:
    """``logits(x)`` is [draws, rows, classes]."""

    logits: Callable[[Tensor], Tensor]
    seconds: float
    notes: dict[str, Any]


def _epochs(net: nn.Module, task: Task, setting: Setting, lr: float) -> Iterator[float]:
    """Trains, and yields each epoch's processor time.

    AdamW at its defaults for fine-tuning, and otherwise the optimiser and prior of ``fit``.
    """
    x, y = task.train
    if setting.pretrained:
        optimizer: Any = torch.optim.AdamW(net.parameters(), lr, fused=True)
    else:
        optimizer = torch.optim.Adam(net.parameters(), lr, weight_decay=1 / len(y), fused=True)
    steps = setting.epochs * math.ceil(len(y) / setting.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    net.train()
    for _ in range(setting.epochs):
        start = time.process_time()
        for rows in torch.randperm(len(y)).split(setting.batch_size):
            optimizer.zero_grad()
            functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        yield time.process_time() - start
    net.eval()


def _train(net: nn.Module, task: Task, setting: Setting, lr: float) -> float:
    return sum(_epochs(net, task, setting, lr))


def time_ratio(task: Task, setting: Setting, lr: float, **options: Any) -> float:
    """Our whole fit's time over plain torch's. Their epochs take turns, so any load is shared."""
    plain_run, seconds = _epochs(task.build(), task, setting, lr), []
    recipe = {"epochs": setting.epochs, "lr": lr, "batch_size": setting.batch_size}
    recipe["callbacks"] = [lambda _: seconds.append(next(plain_run))]
    return _patched(task.build(), task, options, recipe).seconds / sum(seconds) - 1


def plain(task: Task, setting: Setting, lr: float) -> Trained:
    seconds = _train(net := task.build(), task, setting, lr)
    return Trained(lambda x: net(x)[None], seconds, {})


class _RankOne(nn.Module):
    """A layer of BatchEnsemble (Wen, Tran and Ba, 2020). Members take the rows in turn."""

    def __init__(self, layer: Any, scale: float) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape[:2]
        self.layer, self.member = layer, 0
        self.before = nn.Parameter(scale * torch.randn(MEMBERS, inputs))
        self.after = nn.Parameter(scale * torch.randn(MEMBERS, outputs))
        self.bias = nn.Parameter(torch.zeros(MEMBERS, outputs))

    def forward(self, x: Tensor) -> Tensor:
        own = torch.arange(len(x)) % MEMBERS if self.training else torch.tensor([self.member])
        before, after, bias = (
            table[own].view(len(own), -1, *[1] * (x.dim() - 2))
            for table in (self.before, self.after, self.bias)
        )
        return self.layer(x * (1 + before)) * (1 + after) + bias


def batch_ensemble(task: Task, setting: Setting, lr: float, scale: float) -> Trained:
    net, layers = task.build(), []
    for parent in list(net.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear | nn.Conv1d | nn.Conv2d):
                layers.append(_RankOne(child, scale))
                parent.add_module(name, layers[-1])

    def member(x: Tensor, k: int) -> Tensor:
        for layer in layers:
            layer.member = k
        return net(x)

    seconds = _train(net, task, setting, lr)
    return Trained(lambda x: torch.stack([member(x, k) for k in range(MEMBERS)]), seconds, {})


def ours(task: Task, setting: Setting, lr: float, **options: Any) -> Trained:
    """It sees no validation row: whatever it holds out comes from the training rows."""
    recipe = {"epochs": setting.epochs, "lr": lr, "batch_size": setting.batch_size}
    return _patched(task.build(), task, options, recipe)


def retrofit(task: Task, setting: Setting, lr: float) -> Trained:
    """The plain network, frozen, and three epochs on its patch. Validation rows are held out."""
    _train(net := task.build(), task, setting, lr)
    held = tuple(part[:1000] for part in task.validation)
    recipe = {"epochs": 3, "batch_size": setting.batch_size, "holdout": held}
    return _patched(net.requires_grad_(False), task, {}, recipe)


def _patched(net: nn.Module, task: Task, options: dict[str, Any], recipe: Any) -> Trained:
    start, size = time.process_time(), sum(p.numel() for p in net.parameters())
    model = lift(net, "categorical", num_data=len(task.train[1]))
    guide = EnsemblePatchGuide(model, **options)
    history = fit(model, guide, task.train, **recipe, progress=False)
    seconds = time.process_time() - start
    replaced = sum(net.get_parameter(name).numel() for name in model.site_names)
    notes = {
        "overhead": (sum(p.numel() for p in guide.parameters()) - replaced) / size,
        "spread": history.spread,
        "temperature": float(model.likelihood.temperature),
    }

    def logits(x: Tensor) -> Tensor:
        torch.manual_seed(0)
        return predict(model, guide, x, num_samples=MEMBERS).mean.clamp_min(1e-38).log()[None]

    return Trained(logits, seconds, notes)
