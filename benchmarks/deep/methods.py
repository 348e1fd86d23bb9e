"""The methods: plain torch, with or without MC dropout, and ours."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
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

DRAWS = 10
Outputs = dict[str, Tensor]
"""For each part of the data, the outputs [draws, rows, ...]."""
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


def training_data(task: Task, rows: Rows, batch_size: int) -> Rows | DataLoader:
    """The rows as they are, or a loader that augments them."""
    if task.augment is None:
        return rows

    def collate(items: list[Any]) -> Rows:
        x, y = default_collate(items)
        return task.augment(x), y

    return DataLoader(TensorDataset(*rows), batch_size, shuffle=True, collate_fn=collate)


def shuffled(task: Task, setting: Setting, rows: Rows | None = None) -> Iterable[Rows]:
    """One epoch's batches of the ``rows``: by default, of those that ``fit`` trains on."""
    x, y = rows or split_as_fit_does(task.train)[0]
    if task.augment is not None:
        return training_data(task, (x, y), setting.batch_size)
    return ((x[part], y[part]) for part in torch.randperm(len(y)).split(setting.batch_size))


def steps_of(task: Task, setting: Setting, rows: Rows | None = None) -> int:
    _, y = rows or split_as_fit_does(task.train)[0]
    return setting.epochs * math.ceil(len(y) / setting.batch_size)


class PlainLoss(nn.Module):
    """A new network's mean negative log-likelihood, with a learned noise scale for a regression."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.net = task.build().train()
        self.log_scale = nn.Parameter(torch.zeros(())) if task.likelihood == "normal" else None

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.log_scale is None:
            return functional.cross_entropy(self.net(x), y)
        errors = (self.net(x)[:, 0] - y) / self.log_scale.exp()
        return errors.square().mean() / 2 + self.log_scale


def adam(loss: PlainLoss, task: Task, setting: Setting, lr: float) -> torch.optim.Optimizer:
    """AdamW at its defaults for fine-tuning, and otherwise the optimiser and prior of ``fit``."""
    groups: list[dict[str, Any]] = [{"params": list(loss.net.parameters())}]
    if loss.log_scale is not None:
        groups.append({"params": [loss.log_scale], "weight_decay": 0})
    if setting.pretrained:
        return torch.optim.AdamW(groups, lr, fused=True)
    return torch.optim.Adam(groups, lr, weight_decay=1 / len(task.train[1]), fused=True)


def plain_epochs(
    loss: PlainLoss, task: Task, setting: Setting, lr: float, rows: Rows | None = None
) -> Iterator[float]:
    """Train with a cosine schedule, and yield each epoch's processor time."""
    rows, optimizer = rows or split_as_fit_does(task.train)[0], adam(loss, task, setting, lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps_of(task, setting, rows))
    for _ in range(setting.epochs):
        start = time.process_time()
        for x, y in shuffled(task, setting, rows):
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()
            schedule.step()
        yield time.process_time() - start


@torch.no_grad()
def outputs_of(net: nn.Module, task: Task, setting: Setting, held: Rows | None = None) -> Outputs:
    """One draw's outputs on each part of the data, and on the ``held`` rows."""
    parts = parts_of(task, validation=setting.full)
    parts["held"] = held or split_as_fit_does(task.train)[1]
    net.eval()
    return {
        name: torch.cat([net(rows) for rows in x.split(250)])[None]
        for name, (x, _) in parts.items()
    }


def stacked(draws: list[Outputs]) -> Outputs:
    return {part: torch.cat([draw[part] for draw in draws]) for part in draws[0]}


def plain(task: Task, setting: Setting, lr: float, dropout: float = 0.0) -> Outputs:
    """Plain torch, perhaps with MC dropout.

    That acts where our noise does: on the channels that enter each layer after the first.
    """
    loss = PlainLoss(task)

    def drop(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        shape = args[0].shape[:2] + (1,) * (args[0].dim() - 2)
        return args[0] * functional.dropout(torch.ones(shape), dropout)

    layers = [m for m in loss.net.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for layer in layers[1:] if dropout else ():
        layer.register_forward_pre_hook(drop)
    sum(plain_epochs(loss, task, setting, lr))
    return stacked([outputs_of(loss.net, task, setting) for _ in range(DRAWS if dropout else 1)])


def all_rows(task: Task, setting: Setting, lr: float) -> Scores:
    """Plain torch on every training row, with a temperature from the validation rows besides."""
    sum(plain_epochs(loss := PlainLoss(task), task, setting, lr, task.train))
    outputs = outputs_of(loss.net, task, setting, task.validation)
    return calibrated_scores(task, outputs, task.validation[1])


def calibrated_scores(task: Task, outputs: Outputs, held_y: Tensor | None = None) -> Scores:
    """Of the draws' mixture, with the temperature or noise scale that suits the held-out rows."""
    held_y = split_as_fit_does(task.train)[1][1] if held_y is None else held_y
    outputs = {name: output.nan_to_num(0, 1e4, -1e4) for name, output in outputs.items()}

    def scores(output: Tensor, y: Tensor, factor: float) -> dict[str, float]:
        if task.likelihood == "normal":
            by_draw = Normal(output[..., 0], factor)
            metrics = {"rmse": (by_draw.mean.mean(0) - y).square().mean().sqrt()}
        else:
            by_draw = Categorical(logits=output / factor)
            metrics = {"accuracy": (by_draw.probs.mean(0).argmax(1) == y).float().mean()}
        metrics["nll"] = math.log(len(output)) - by_draw.log_prob(y).logsumexp(0).mean()
        return {name: float(value) for name, value in metrics.items()}

    def held_nll(log_factor: float) -> float:
        """As in ``fit``, one more label, a runner-up, keeps easy rows from promising certainty."""
        held, y, factor = outputs["held"], held_y, math.exp(log_factor)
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
    data, start = training_data(task, task.train, setting.batch_size), time.process_time()
    pair = model, EnsemblePatchGuide(model, **guide)
    recipe = {"epochs": setting.epochs, "batch_size": setting.batch_size, "progress": False}
    return pair, fit(*pair, data, **recipe, **options), time.process_time() - start


def ours(
    task: Task, setting: Setting, lr: float, *, tuning: bool, average: bool = True, **guide: Any
) -> dict[str, Any]:
    """The scores of ``predict``'s draws, and the test NLL of the mean network, ``net`` itself."""
    (model, fitted), history, _ = _fitted(task, setting, guide, lr=lr, average=average)
    parts = parts_of(task, validation=tuning)
    report: dict[str, Any] = {name: evaluate(model, fitted, rows) for name, rows in parts.items()}
    report["mean network"] = evaluate(model, EnsemblePatchGuide.map(model), task.test)
    return report | {"summary": history.summary}


def time_ratio(task: Task, setting: Setting) -> float:
    """Our whole fit's time over plain torch's. Their epochs take turns, so any load is shared."""
    next(plain_epochs(PlainLoss(task), task, setting, setting.lr))  # Torch imports some parts late.
    run, seconds = plain_epochs(PlainLoss(task), task, setting, setting.lr), []
    take_turn: Callable[[object], None] = lambda _: seconds.append(next(run))  # noqa: E731
    total = _fitted(task, setting, {}, lr=setting.lr, callbacks=[take_turn])[2]
    return total / sum(seconds) - 1
