"""The two strongest rivals that also cost one training run: IVON and SWAG."""

import math

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import update_bn

from .methods import DRAWS, Outputs, PlainLoss, adam, outputs_of, shuffled, stacked, steps_of
from .tasks import Setting, Task

_WARM_UP, _SWAG_START, _SWAG_RANK, _NORM_BATCHES = 0.05, 0.6, 20, 16


def ivon(task: Task, setting: Setting, lr: float, ess: float, hessian: float) -> Outputs:
    """Shen and others (2024), by their own ``ivon-opt``, with a warm-up and a cosine.

    Its effective sample size is ``ess`` times the rows, and its Hessian starts at ``hessian``.
    """
    from ivon import IVON

    loss, rows, steps = PlainLoss(task), len(task.train[1]), steps_of(task, setting)
    optimizer = IVON(
        list(loss.parameters()), lr, ess * rows, hessian, beta2=0.9999, weight_decay=1 / rows
    )

    def factor(step: int) -> float:
        return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)

    schedule = LambdaLR(optimizer, factor)
    for _ in range(setting.epochs):
        for x, y in shuffled(task, setting):
            with optimizer.sampled_params(train=True):
                optimizer.zero_grad()
                loss(x, y).backward()
            optimizer.step()
            schedule.step()
    draws = []
    for _ in range(DRAWS):
        with optimizer.sampled_params():
            draws.append(outputs_of(loss.net, task, setting))
    return stacked(draws)


def swag(task: Task, setting: Setting, lr: float, floor: float, scale: float) -> Outputs:
    """Maddox and others (2019): a Gaussian, diagonal plus low rank, fitted to the late iterates.

    The rate falls to ``floor`` times ``lr``, and stays there while the iterates are collected.
    The covariance is ``scale`` times theirs: ½ in the paper, and 0 for plain weight averaging.
    """
    loss, steps = PlainLoss(task), steps_of(task, setting)
    optimizer, start = adam(loss, task, setting, lr), round(_SWAG_START * steps)
    collected = set(torch.linspace(start, steps, _SWAG_RANK).round().int().tolist())

    def factor(step: int) -> float:
        return floor + (1 - floor) * min(max(3 * (1 - step / start), 0), 1)

    schedule, iterates = LambdaLR(optimizer, factor), []
    for _ in range(setting.epochs):
        for x, y in shuffled(task, setting):
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()
            schedule.step()
            if schedule.last_epoch in collected:
                iterates.append(parameters_to_vector(loss.net.parameters()).detach())
    deviation, mean = torch.std_mean(torch.stack(iterates), 0)
    low_rank, draws = (torch.stack(iterates) - mean) / math.sqrt(len(iterates) - 1), []
    for _ in range(DRAWS if scale else 1):
        noise = deviation * torch.randn_like(mean) + torch.randn(len(iterates)) @ low_rank
        vector_to_parameters(mean + math.sqrt(scale / 2) * noise, loss.net.parameters())
        _measure_norms(loss.net, task, setting)
        draws.append(outputs_of(loss.net, task, setting))
    return stacked(draws)


def _measure_norms(net: nn.Module, task: Task, setting: Setting) -> None:
    batches = zip(range(_NORM_BATCHES), shuffled(task, setting), strict=False)
    update_bn((batch for _, batch in batches), net)
