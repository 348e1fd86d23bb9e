"""A deep ensemble and MC dropout in plain torch, with networks like the estimators', and Adam."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .scoring import Fitted, Pair, Predictor, calibrated

DROPOUT_RATES, DROPOUT_DRAWS = (0.005, 0.05), 32


class Networks(nn.Module):
    """Unconnected networks, on inputs [networks, rows, features]."""

    def __init__(self, x: Tensor, count: int, embedded: bool, dropout: float) -> None:
        super().__init__()
        self.count, self.dropout = count, dropout
        self.columns = [i for i, own in enumerate(x.T) if embedded and len(own.unique()) > 2]
        shape = count, len(self.columns)
        knots = x.quantile(torch.linspace(0, 1, 17), 0).T[self.columns, :, None]
        self.starts, self.slopes = (
            knots[:, :-1].contiguous(),
            1 / knots.diff(dim=1).clamp_min(1e-4).contiguous(),
        )
        self.ramps = nn.Parameter(torch.zeros(*shape, 3, 16))
        self.waves = nn.Parameter(torch.randn(*shape, 3, 6) / math.sqrt(6))
        self.frequencies = nn.Parameter(torch.randn(*shape, 6, 1))
        self.phases = nn.Parameter(math.pi * (2 * torch.rand(*shape, 6, 1) - 1))
        sizes = list(pairwise([x.shape[1] + 3 * len(self.columns), 96, 96, 96, 2]))
        self.gain = nn.Parameter(torch.ones(count, 1, sizes[0][0]))
        self.weights = nn.ParameterList(
            (2 * torch.rand(count, a, b) - 1) / a**0.5 for a, b in sizes
        )
        self.biases = nn.ParameterList((2 * torch.rand(count, 1, b) - 1) / 10 for _, b in sizes)

    def forward(self, x: Tensor) -> Pair:
        if self.columns:
            own = x.mT[:, self.columns, None]
            ramps = ((own - self.starts) * self.slopes).clamp_(0, 1).sub_(0.5)
            waves = torch.addcmul(self.phases, own, self.frequencies, value=0.4 * math.pi).cos()
            x = torch.cat([x, 0.6 * (self.ramps @ ramps + self.waves @ waves).flatten(1, 2).mT], 2)
        x = x * self.gain
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = x if not number else functional.silu(x) if number > 1 else x.relu()
            if number and self.dropout:
                x = x * torch.rand_like(x).gt_(self.dropout).div_(1 - self.dropout)
            x = torch.baddbmm(bias, x, weight)
        return x[..., 0], functional.softplus(x[..., 1])

    @torch.no_grad()
    def predict(self, x: Tensor) -> Pair:
        by_draw = [
            self(x.expand(self.count, -1, -1)) for _ in range(DROPOUT_DRAWS if self.dropout else 1)
        ]
        locs, scales = map(torch.cat, zip(*by_draw, strict=True))
        return locs, scales


class Recipe(NamedTuple):
    embedded: bool
    prior_scale: float
    share: float
    rate: float
    batch_size: int


RECIPES = Recipe(False, 1.0, 0.25, 0.01, 256), Recipe(True, 5.0, 1.0, 0.015, 512)


def _train(net: Networks, recipe: Recipe, floor: float, steps: int, data: Pair) -> Predictor:
    """A single network takes up to 1,024 rows a step, and each member of an ensemble about 256."""
    x, y = data
    size = 256 if net.count > 1 else min(max(len(y) / 4, recipe.batch_size), 1024)
    size = math.ceil(len(y) / max(round(len(y) / size), 1))
    decay = 1 / (recipe.prior_scale**2 * len(y))
    optimizer = torch.optim.Adam(
        net.parameters(), betas=(0.9, 0.95), weight_decay=decay, fused=True
    )
    order = torch.zeros(net.count, 0, dtype=torch.long)
    for step in range(steps):
        rate = recipe.rate * min((step + 1) / (0.05 * steps), 1)
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        order = order if order.numel() else torch.rand(net.count, len(y)).argsort(1)
        rows, order = order[:, :size], order[:, size:]
        loc, scale = net(x[rows])
        variance = scale.square() + floor**2
        optimizer.zero_grad()
        (((y[rows] - loc).square() / variance + variance.log()).mean(1).sum() / 2).backward()
        optimizer.step()
    return net.predict


def _ladders(train: Pair, held: Pair, floor: float, count: int, dropout: float) -> Iterator[Fitted]:
    rows = len(train[1]) + len(held[1])
    longest = min(max(6 * rows, 100), 1600) * max(rows / 1000, 1) ** (1 / 3)

    def fresh(recipe: Recipe, ladder: list[int], data: Pair) -> Predictor:
        net = Networks(data[0], count, recipe.embedded, dropout)
        return [_train(net, recipe, floor, steps, data) for steps in ladder][-1]

    for recipe in RECIPES:
        net, most = Networks(train[0], count, recipe.embedded, dropout), longest * recipe.share
        lowest, worse, ladder = math.inf, 0, []
        for power in range(min(max(int(math.log2(most / 25)), 0), 5), -1, -1):
            ladder = [*ladder, steps := math.ceil(most / 2**power)]
            again = partial(_train, copy.deepcopy(net), recipe, floor, steps)
            _train(net, recipe, floor, steps, train)
            calibration = calibrated(net.predict(held[0]), held[1], floor)
            others = partial(fresh, recipe, ladder), round(longest) // (2 * steps)
            rung = Fitted(copy.deepcopy(net).predict, calibration, again, *others)
            lowest, worse = min(lowest, rung.nll), worse + 1
            if rung.nll < lowest + 0.02 * min(100 / len(held[1]), 1) ** 0.5:
                best, worse = rung, 0
            elif worse == 2:
                break
        yield best


def ensemble(train: Pair, held: Pair, floor: float) -> Iterator[Fitted]:
    return _ladders(train, held, floor, 5, 0.0)


def dropout(train: Pair, held: Pair, floor: float) -> Iterator[Fitted]:
    return (rung for rate in DROPOUT_RATES for rung in _ladders(train, held, floor, 1, rate))
