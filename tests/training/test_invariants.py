"""What must make no difference, on seeded random problems."""

import contextlib
import itertools
import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormalMessenger
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save
from pyro_empatch.network import Weighted
from pyro_empatch.training import DirectLoss

from ..scenarios import COUPLINGS, assert_same, fit, small_net, state_of

SEEDS = range(4)


class Custom(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.net = small_net(norm)

    def forward(self, x):
        return self.net(x).squeeze()


def problem(seed, rows=21):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    x = torch.randint(4, (rows, 4)).float()
    net = (Custom if seed % 2 else small_net)(choose([nn.BatchNorm1d, nn.LayerNorm]))
    model = lift(net, "categorical", num_data=rows)
    return model, EnsemblePatchGuide(model, coupling=COUPLINGS[seed % 4]), x, x[:, :3].argmax(1)


@pytest.mark.parametrize("seed", SEEDS)
def test_container_type_column_order_and_batch_size_do_not_change_a_prediction(seed, tmp_path):
    *pair, x, y = problem(seed)
    frame, rows = pd.DataFrame(x.numpy(), columns=list("abcd")), TensorDataset(x, y)
    fit(*pair, (frame, pd.Series(y.numpy())), epochs=2)
    save(tmp_path / "fit", *pair)
    load(tmp_path / "fit", *(pair := problem(seed)[:2]))
    expected, scores = predict(*pair, x).mean, evaluate(*pair, (x, y))
    forms = [x.double(), x.long(), x.long().numpy(), x.numpy().astype("uint16"), x.tolist()]
    forms += [frame[list("cadb")], frame.assign(extra="text"), frame.convert_dtypes()]
    forms += [scipy.sparse.csr_matrix(x), x.to_sparse(), np.ma.masked_array(x), rows]
    loaders = [DataLoader(rows, 4, shuffle=True), DataLoader(rows, 4, drop_last=True)]
    loaders += [DataLoader(rows, 4, sampler=SubsetRandomSampler(range(21)))]
    for form, size in zip(forms + loaders, itertools.cycle([None, 1, 5, 20])):
        assert_close(predict(*pair, form, batch_size=size).mean, expected)
    for data in (
        *loaders,
        (frame[list("dcba")], pd.Series(y.numpy())),
    ):
        assert evaluate(*pair, data) == pytest.approx(scores, abs=1e-5)
    for lone in (x[3], frame.iloc[3][::-1]):
        assert_close(predict(*pair, lone).mean, expected[3:4])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_networks_minibatches_have_the_whole_datas_gradient_on_average(seed):
    x, y = problem(seed, 6)[2:]
    y, weights = y.where(torch.rand(6) < 0.7, -100), torch.rand(6)
    model = lift(small_net(nn.LayerNorm), "categorical", num_data=6, label_smoothing=0.1)
    loss = DirectLoss(model, EnsemblePatchGuide.map(model))

    def gradient(rows):
        value = loss(x[rows], Weighted(y[rows], weights[rows]))
        return torch.autograd.grad(value, model.net[0].weight)[0]

    gradients = [gradient(list(rows)) for rows in itertools.combinations(range(6), 2)]
    assert_close(torch.stack(gradients).mean(0), gradient(list(range(6))))


def hand_written(style):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.5, 1.0))
        pyro.factor("belief", -mean.square())
        rows = dist.Normal(mean, 1.0)
        if style == "summed factor":
            return pyro.factor("data", rows.log_prob(y).sum())
        scales = {"tempered": 0.5, "weighted": y.abs(), "scales itself": 12 / len(y)}
        size = {"plate": (12, len(y)), "subsample": (12, None, torch.arange(len(y)))}
        with (
            pyro.plate("rows", *size.get(style, (len(y),))),
            poutine.scale(scale=scales.get(style, 1.0)),
        ):
            if style == "factor":
                return pyro.factor("data", rows.log_prob(y))
            return pyro.sample("obs", rows, obs=y)

    return poutine.scale(model, 0.1) if style == "all scaled" else model


STYLES = ["plain", "tempered", "weighted", "scales itself", "plate", "subsample", "all scaled"]


@pytest.mark.parametrize("style", [*STYLES, "factor", "summed factor"])
def test_a_hand_written_models_minibatches_do_too(style):
    model, y = hand_written(style), 2 + torch.randn(12)
    guide = AutoDelta(model)
    loss = Trace_ELBO().differentiable_loss(model, guide, y) / 12
    (expected,), gradients = torch.autograd.grad(loss, list(guide.parameters())), []
    next(guide.parameters()).register_hook(gradients.append)
    fit(model, guide, (y,), epochs=1, batch_size=3, lr=0)
    assert_close(torch.stack(gradients).mean(), expected)


def test_a_messenger_guides_minibatches_are_scaled():
    model, y = hand_written("plain"), torch.full((60,), 2.0)
    fit(model, guide := AutoNormalMessenger(model), (y,), epochs=15, batch_size=3, lr=0.1)
    assert guide.median(y)["mean"].item() == pytest.approx(120.5 / 63, abs=0.1)


def images(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(16, 3)
    layout = torch.channels_last if seed % 2 else torch.contiguous_format
    model = lift(nn.Sequential(*layers).to(memory_format=layout), "categorical", num_data=30)
    return model, EnsemblePatchGuide(model, coupling=COUPLINGS[seed % 4])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_that_is_watched_and_interrupted_ends_as_an_unbroken_one(seed, tmp_path):
    x, y = torch.randn(30, 3, 4, 4), torch.arange(30) % 3
    data = DataLoader(TensorDataset(x, y), 8, shuffle=True) if seed > 1 else (x, y)

    def watch(epoch):
        predict(epoch.model.eval(), epoch.guide, x, num_samples=3)
        if stop == epoch.number:
            raise KeyboardInterrupt

    options = {"epochs": np.int64(4), "batch_size": 8, "holdout": 0.2}
    fit(*(unbroken := images(seed)), data, **options)
    options |= {"callbacks": [watch], "validation": data, "checkpoint": tmp_path / "run"}
    for stop in (1 + seed % 3, None):  # noqa: B007
        with contextlib.suppress(KeyboardInterrupt):
            fit(*(pair := images(seed)), data, **options)
    assert_same(state_of(*pair), state_of(*unbroken))
