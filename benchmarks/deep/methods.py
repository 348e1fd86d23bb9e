"""The methods: plain torch, with or without MC dropout, and ours."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, default_collate

from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift

from .images import Rows
from .tasks import Setting, Task

DROPOUT_DRAWS = 10
Scores = dict[str, dict[str, float]]
"""For each part of the data, ``nll``, and ``accuracy`` or ``rmse``."""


def split_as_fit_does(rows: Rows) -> tuple[Rows, Rows]:
    """The rows that ``fit`` trains on by default, and those that it holds out."""
    x, y = rows
    count = min(len(y) // 10, int(3 * math.sqrt(len(y))), 1000)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return (x[order[count:]], y[order[count:]]), (x[order[:count]], y[order[:count]])


def parts_of(task: Task, *, validation: bool) -> dict[str, Rows]:
    parts = {"validation": task.validation if validation else None, "test": task.test}
    return {name: rows for name, rows in (parts | {"corrupted": task.corrupted}).items() if rows}


def _data(task: Task, rows: Rows, batch_size: int) -> Any:
    if task.augment is None:
        return rows

    def collate(items: list[Any]) -> Rows:
        x, y = default_collate(items)
        return task.augment(x), y

    return DataLoader(TensorDataset(*rows), batch_size, shuffle=True, collate_fn=collate)


def plain_epochs(net: nn.Module, task: Task, setting: Setting, lr: float) -> Iterator[float]:
    """Train with a cosine schedule, and yield each epoch's processor time.

    AdamW at its defaults for fine-tuning, and otherwise the optimiser and prior of ``fit``.
    """
    (x, y), size = split_as_fit_does(task.train)[0], setting.batch_size
    log_scale, data = nn.Parameter(torch.zeros(())), _data(task, (x, y), size)
    groups = [{"params": list(net.parameters())}, {"params": [log_scale], "weight_decay": 0}]
    if setting.pretrained:
        optimizer: Any = torch.optim.AdamW(groups, lr, fused=True)
    else:
        optimizer = torch.optim.Adam(groups, lr, weight_decay=1 / len(task.train[1]), fused=True)
    steps = setting.epochs * math.ceil(len(y) / size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    net.train()
    for _ in range(setting.epochs):
        start = time.process_time()
        shuffled = ((x[rows], y[rows]) for rows in torch.randperm(len(y)).split(size))
        for inputs, targets in shuffled if task.augment is None else data:
            optimizer.zero_grad()
            if task.likelihood == "normal":
                errors = (net(inputs)[:, 0] - targets) / log_scale.exp()
                (errors.square().mean() / 2 + log_scale).backward()
            else:
                functional.cross_entropy(net(inputs), targets).backward()
            optimizer.step()
            schedule.step()
        yield time.process_time() - start
    net.eval()


def plain(task: Task, setting: Setting, lr: float, dropout: float = 0.0) -> dict[str, Tensor]:
    """The outputs [draws, rows, ...] on each part of the data, and on the held-out rows.

    Dropout acts where our noise does: on the channels that enter each layer after the first.
    """
    net = task.build()

    def drop(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        shape = args[0].shape[:2] + (1,) * (args[0].dim() - 2)
        return args[0] * functional.dropout(torch.ones(shape), dropout)

    layers = [m for m in net.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for layer in layers[1:] if dropout else ():
        layer.register_forward_pre_hook(drop)
    sum(plain_epochs(net, task, setting, lr))
    parts = parts_of(task, validation=setting.full) | {"held": split_as_fit_does(task.train)[1]}
    draws = range(DROPOUT_DRAWS if dropout else 1)
    with torch.no_grad():
        return {
            name: torch.stack([torch.cat([net(rows) for rows in x.split(250)]) for _ in draws])
            for name, (x, _) in parts.items()
        }


def calibrated_scores(task: Task, outputs: dict[str, Tensor]) -> Scores:
    """Of the draws' mixture, with the temperature or noise scale that suits the held-out rows."""

    def scores(output: Tensor, y: Tensor, factor: float) -> dict[str, float]:
        if task.likelihood == "normal":
            each = Normal(output[..., 0], factor)
            found = {"rmse": (each.mean.mean(0) - y).square().mean().sqrt()}
        else:
            each = Categorical(logits=output / factor)
            found = {"accuracy": (each.probs.mean(0).argmax(1) == y).float().mean()}
        found["nll"] = math.log(len(output)) - each.log_prob(y).logsumexp(0).mean()
        return {name: float(value) for name, value in found.items()}

    def held_nll(log_factor: float) -> float:
        """As in ``fit``, one more label, a runner-up, keeps easy rows from promising certainty."""
        held, y, factor = outputs["held"], split_as_fit_does(task.train)[1][1], math.exp(log_factor)
        nll = scores(held, y, factor)["nll"]
        if task.likelihood == "normal":
            return nll
        rivals = held[0].scatter(1, y[:, None], -math.inf).argmax(1)
        return nll + scores(held, rivals, factor)["nll"] / (len(y) + 1)

    best = minimize_scalar(held_nll, bounds=(-4, 3))
    parts = parts_of(task, validation="validation" in outputs)
    return {name: scores(outputs[name], y, math.exp(best.x)) for name, (_, y) in parts.items()}


def _fitted(task: Task, setting: Setting, guide: dict[str, Any], **options: Any) -> tuple[Any, ...]:
    model = lift(task.build(), task.likelihood, num_data=len(task.train[1]))
    data, start = _data(task, task.train, setting.batch_size), time.process_time()
    pair = model, EnsemblePatchGuide(model, **guide)
    recipe = {"epochs": setting.epochs, "batch_size": setting.batch_size, "progress": False}
    return pair, fit(*pair, data, **recipe, **options), time.process_time() - start


def ours(
    task: Task, setting: Setting, lr: float, *, tuning: bool, average: bool = True, **guide: Any
) -> dict[str, Any]:
    """The scores of ``predict``'s draws, and the test NLL of the mean network, ``net`` itself."""
    (model, fitted), history, _ = _fitted(task, setting, guide, lr=lr, average=average)
    parts = parts_of(task, validation=tuning)
    found: dict[str, Any] = {name: evaluate(model, fitted, rows) for name, rows in parts.items()}
    found["mean network"] = evaluate(model, EnsemblePatchGuide.map(model), task.test)
    return found | {"summary": history.summary}


def time_ratio(task: Task, setting: Setting) -> float:
    """Our whole fit's time over plain torch's. Their epochs take turns, so any load is shared."""
    next(plain_epochs(task.build(), task, setting, setting.lr))  # Torch imports some parts late.
    run, seconds = plain_epochs(task.build(), task, setting, setting.lr), []
    take_turn: Callable[[object], None] = lambda _: seconds.append(next(run))  # noqa: E731
    total = _fitted(task, setting, {}, lr=setting.lr, callbacks=[take_turn])[2]
    return total / sum(seconds) - 1
