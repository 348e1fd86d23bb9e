"""Held-out rows are new to the fit, and what they set does not distort the classes' rates."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, default_collate

from pyro_empatch import EnsemblePatchGuide, lift, predict

from ..scenarios import classes, fit


class Watched(nn.Sequential):
    """Notes the inputs that it is trained on, and those that it is scored on."""

    def __init__(self, features=4, outputs=3):
        super().__init__(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, outputs))
        self.seen = {True: set(), False: set()}

    def forward(self, x):
        if isinstance(x, torch.Tensor):
            self.seen[self.training].update(map(tuple, x.round(decimals=3).tolist()))
        return super().forward(x)


def watched_fit(data, rows, features=4):
    model = lift(Watched(features), "categorical", num_data=rows)
    return model.net.seen, fit(model, EnsemblePatchGuide(model), data, epochs=1)


@pytest.mark.parametrize("form", ["tensors", "loader", "joined"])
def test_copies_stay_on_one_side(form):
    x, y = classes(600)
    thrice = x.repeat(3, 1), y.repeat(3)
    loader, joined = (
        DataLoader(TensorDataset(*thrice), 128),
        ConcatDataset([TensorDataset(x, y)] * 3),
    )
    seen, history = watched_fit({"tensors": thrice, "loader": loader, "joined": joined}[form], 1800)
    assert history.held_out == 180 and len(seen[False] - seen[True]) == 60


def test_discrete_rows_that_repeat_by_chance_are_all_trained_on():
    level = torch.randint(60, (1200,))
    seen, history = watched_fit((functional.one_hot(level).float(), level % 3), 1200, 60)
    assert history.held_out == 103 and len(seen[True]) == 60


def test_rows_are_held_out_unmixed():
    def mixup(items):
        (x, y), share = default_collate(items), torch.rand(())
        y = functional.one_hot(y, 3).float()
        return x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)

    x, y = classes(600)
    seen, history = watched_fit(DataLoader(TensorDataset(x, y), 30, collate_fn=mixup), 600)
    assert (
        len(seen[False] & set(map(tuple, x.round(decimals=3).tolist()))) >= history.held_out == 60
    )


@pytest.mark.parametrize(("likelihood", "outputs"), [("bernoulli", 1), ("categorical", 2)])
def test_a_temperature_keeps_a_rare_events_rate(likelihood, outputs):
    x = torch.randn(6000, 4)
    y = (x[:, 0] > 2.1).long()
    misleading = x[:100], torch.where(torch.arange(100) < 4, 1 - y[:100], y[:100])
    model = lift(Watched(4, outputs), likelihood, num_data=3000)
    fit(
        model,
        guide := EnsemblePatchGuide(model),
        (x[:3000], y[:3000]),
        epochs=10,
        holdout=misleading,
    )
    rate = predict(model, guide, x[3000:]).mean.reshape(3000, -1)[:, -1].mean()
    assert model.likelihood.temperature > 2 and rate == pytest.approx(
        y.float().mean().item(), rel=0.3
    )


def test_a_scheduler_that_overwrites_the_rates_leaves_the_patch_its_own():
    model = lift(Watched(), "categorical", num_data=40)
    guide = EnsemblePatchGuide(model, gains=None)
    before = {name: means.clone() for name, means in guide.components().items()}

    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

    fit(model, guide, classes(), epochs=3, patch_lr=0.0, scheduler=cycle, holdout=None)
    torch.testing.assert_close(guide.components(), before)
