"""What a checkpoint holds and refuses, and what is checked before the first step."""

import os
from contextlib import suppress

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, load

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    free_classifier,
    plain_fit,
    state_of,
)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_checkpoint_refuses_other_data_and_settings_and_leaves_the_fit_alone(streamed, tmp_path):
    rows = TensorDataset(*classes(80))
    first, second = (
        DataLoader(Subset(rows, own), 8) if streamed else rows[own]
        for own in (range(40), range(40, 80))
    )
    options = {"epochs": 1, "checkpoint": tmp_path / "run"}
    fit(*classifier(), first, **options)
    before = state_of(*(pair := classifier()))
    with pytest.raises(ValueError, match="other data"):
        fit(*pair, second, **options)
    with pytest.raises(ValueError, match="clip_norm"):
        fit(*pair, first, clip_norm=1.0, **options)
    assert_same(state_of(*pair), before)


def test_a_run_with_patience_leaves_its_best_epoch_in_the_checkpoint(tmp_path):
    (x, y), path = classes(), tmp_path / "run"
    held = x, (y + 1) % 3
    history = plain_fit(
        *classifier(), (x, y), epochs=20, validation=held, patience=5, checkpoint=path
    )
    load(path, *(loaded := classifier()))
    assert evaluate(*loaded, held)["nll"] == pytest.approx(min(history["val_nll"]))


def test_what_can_be_checked_is_checked_before_the_first_step(tmp_path):
    (model, guide), (x, y), steps = classifier(), classes(), []
    model.net[0].weight.register_hook(steps.append)
    (tmp_path / "file").touch()
    bad = {
        "checkpoint": tmp_path / "file" / "run",
        "validation": (x, y + 1),
        "callbacks": [3],
        "lr": "0.1",
    }
    for name, value in bad.items():
        with pytest.raises((OSError, TypeError, ValueError)):
            fit(model, guide, (x, y), epochs=2, **{name: value})
    assert not steps
    assert len(fit(model, guide, (x, y), epochs=5, callbacks=[lambda _: np.True_])) == 1


def test_a_full_disk_does_not_end_a_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space"):
        assert len(fit(*classifier(), classes(), epochs=3, checkpoint=tmp_path / "run")) == 3
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_refuses_the_same_labels_with_the_inputs_columns_in_another_order(tmp_path):
    (x, y), options = classes(), {"epochs": 1, "checkpoint": tmp_path / "run"}
    plain_fit(*classifier(), (x, y), **options)
    with pytest.raises(ValueError, match="other data"):
        plain_fit(*classifier(), (x.roll(1, 1), y), **options)


def test_a_checkpoint_refuses_the_same_code_under_another_prior(tmp_path):
    def run(prior_scale):
        def model(y):
            level = pyro.sample("level", dist.Normal(0.0, prior_scale))
            pyro.sample("obs", dist.Normal(level, 1.0).expand([len(y)]).to_event(1), obs=y)

        options = {"epochs": 2, "checkpoint": tmp_path / "run"}
        return fit(model, EnsemblePatchGuide.map(model), (torch.ones(9),), **options)

    assert run(3.0) == run(3.0)
    with pytest.raises(ValueError, match="another model"):
        run(0.1)


def test_finished_trial_runs_are_not_made_again(tmp_path):
    data, steps = classes(), []

    def run(path, stop=None):
        def count(net, *_):
            steps[-1] += net.training
            if steps[-1] == stop and net.training:
                raise KeyboardInterrupt

        torch.manual_seed(1)
        steps.append(0)
        (pair := classifier(nn.LayerNorm))[0].net.register_forward_hook(count)
        fit(*pair, data, epochs=10, checkpoint=path)
        return state_of(*pair)

    unbroken = run(tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", stop=25)
    assert_same(run(tmp_path / "run"), unbroken)
    assert steps[2] == steps[0] - 20


@pytest.mark.parametrize("stop", [None, 4])
def test_a_checkpoint_with_patience_loads_as_the_best_epoch_and_resumes_from_the_last(
    stop, tmp_path
):
    (x, y), seen = classes(), []
    wrong = x, (y + 1) % 3

    def interrupt(epoch):
        seen.extend(epoch.history["val_nll"][-1:])
        if epoch.number == stop:
            raise KeyboardInterrupt

    def run(path, *callbacks):
        torch.manual_seed(1)
        pair, options = free_classifier(nn.LayerNorm, coupling="joint"), {"callbacks": callbacks}
        return fit(
            *pair, (x, y), epochs=20, validation=wrong, patience=6, checkpoint=path, **options
        )

    with suppress(KeyboardInterrupt):
        run(tmp_path / "run", interrupt)
    load(tmp_path / "run", *(fresh := free_classifier(nn.LayerNorm, coupling="joint")))
    nll = evaluate(*fresh, wrong)["nll"]
    assert nll < min(seen) + 1e-5 < seen[-1] and (stop is None or nll > min(seen) - 1e-5)
    assert run(tmp_path / "run") == run(None)
