"""Mistakes that would give a wrong number, or lose work, are put right or named in good time."""

import copy
import os

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import ReweightedWakeSleep
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save
from pyro_empatch.prediction import calibrate

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    line,
    linear_model,
    plain_fit,
    regressor,
    state_of,
)


def point(model, *data, epochs=200, **options):
    fit(model, guide := EnsemblePatchGuide.map(model), data, epochs=epochs, lr=0.1, **options)
    return guide


def frame(x):
    return pd.DataFrame(x.numpy(), columns=list("abcd")[: x.shape[1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x.rename(columns={"b": "B"}), y), r"lacks \['b'\]"),
        (lambda x, y: (x, y.set_axis(y.index + 1)), "indexes differ"),
        (lambda x, y: (x.assign(a=pd.Timestamp("2020-01-01")), y), "column 'a' holds dates"),
        (lambda x, y: (np.ma.masked_greater(x.to_numpy(), 1), y), "NaN"),
    ],
)
def test_tables_that_do_not_match(change, message):
    (x, y), pair = classes(), classifier()
    fit(*pair, data := (frame(x), pd.Series(y.numpy())), epochs=1)
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(*pair, change(*data))


def test_a_hand_written_models_columns_are_matched_by_name():
    x, y = line()
    guide = point(linear_model, frame(x), y, epochs=5)
    assert_same(*(predict(linear_model, guide, own).mean for own in (x, frame(x)[list("cba")])))


def test_a_sampler_that_repeats_rows_is_named():
    loader = DataLoader(TensorDataset(*classes()), 8, sampler=WeightedRandomSampler([1] * 40, 40))
    with pytest.warns(UserWarning, match="shuffles or repeats"):
        predict(*classifier(), loader)


@pytest.mark.parametrize(
    ("last", "name"), [(nn.Softmax(1), "categorical"), (nn.Sigmoid(), "bernoulli")]
)
def test_probabilities_are_not_read_as_logits(last, name):
    net, x = nn.Sequential(nn.Linear(4, 3), last), 3 * classes()[0]
    model = lift(net, name, num_data=40)
    assert_close(predict(model, EnsemblePatchGuide.map(model), x).mean, net(x))


def test_a_softmax_that_cannot_be_seen_in_the_code_is_seen_in_the_output():
    class Hidden(nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(1) if len(x) else x

    model = lift(Hidden(4, 3), "categorical", num_data=40)
    with pytest.warns(UserWarning, match="softmax"):
        fit(model, EnsemblePatchGuide(model), classes(), epochs=1)


def test_out_of_bag_rows_in_another_order():
    (x, y), pair = line(), regressor(coupling="joint")
    fit(*pair, (x, y), epochs=1, bootstrap=True)
    with pytest.raises(ValueError, match="in their order"):
        calibrate(*pair, (x.flip(0), y.flip(0)), out_of_bag=True)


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


def test_saving_keeps_the_mode_expands_a_tilde_and_clears_a_killed_writers_file(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "fit").touch(0o600)
    (tmp_path / ".fit.99999999.partial").touch()
    save("~/fit", *classifier())
    load("~/fit", *classifier())
    assert [(p.name, p.stat().st_mode & 0o777) for p in tmp_path.iterdir()] == [("fit", 0o600)]


def test_a_full_disk_does_not_end_a_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr("pyro_empatch.training._backup._bytes_of", full)
    monkeypatch.setattr("pyro_empatch.training._backup._IN_MEMORY", 0)
    with pytest.warns(UserWarning, match="No space"):
        assert len(fit(*classifier(), classes(), epochs=3, checkpoint=tmp_path / "run")) == 3
    assert not list(tmp_path.iterdir())


def test_a_guide_knows_its_model_but_accepts_a_copy():
    (model, guide), (x, _) = classifier(), classes()
    assert_same(predict(copy.deepcopy(model), guide, x).mean, predict(model, guide, x).mean)
    with pytest.warns(UserWarning, match="built for another model"):
        predict(classifier()[0], guide, x)


def with_level(x, y=None):
    level, slope = pyro.param("level", torch.zeros(())), pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(level + slope * x, 0.5), obs=y)


@pytest.mark.parametrize("clear", [False, True])
def test_two_fits_keep_their_own_params(clear, tmp_path):
    x, guides = torch.linspace(-2, 2, 9), []
    for level in (3, -3):
        guides.append(point(with_level, x, x + level, epochs=400))
        if clear:
            pyro.clear_param_store()
    save(tmp_path / "fit", with_level, guides[0])
    load(tmp_path / "fit", with_level, loaded := EnsemblePatchGuide.map(with_level))
    found = [predict(with_level, guide, torch.zeros(1)).mean.item() for guide in (loaded, *guides)]
    assert found == pytest.approx([3, 3, -3], abs=0.02)


def test_a_layer_that_nobody_trains_is_named():
    layer = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match="Linear.*not trained"):
        point(lambda x, y: linear_model(layer(x), y), *line(), epochs=1)


def test_marked_sites_are_enumerated():
    def mixture(y):
        means = pyro.sample("means", dist.Normal(0.0, 99.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
            pyro.sample("obs", dist.Normal(means[z], 1.0), obs=y)

    start = init_to_value(values={"means": torch.tensor([-1.0, 1.0])})
    guide = EnsemblePatchGuide.map(mixture, init_loc_fn=start)
    fit(mixture, guide, (torch.tensor([-3.0, 3.0]).repeat(10),), epochs=50, lr=0.2, batch_size=10)
    assert guide.median()["means"].tolist() == pytest.approx([-3, 3], abs=0.05)


@pytest.mark.parametrize("own_mask", [False, True])
def test_masked_rows_may_be_nan_and_stay_out_of_the_scores(own_mask):
    def model(y):
        rows = dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0).expand([len(y)])
        with pyro.plate("rows", len(y)), poutine.mask(mask=True if own_mask else ~y.isnan()):
            pyro.sample("obs", rows.mask(~y.isnan()) if own_mask else rows, obs=y)

    y = torch.tensor([2, 2, torch.nan, 2])
    guide = point(model, y)
    assert guide.median()["mean"].item() == pytest.approx(1.5, abs=0.01)
    assert evaluate(model, guide, (y,))["rmse"] == pytest.approx(0.5, abs=0.01)


def test_a_nan_that_the_model_does_not_mask_is_located():
    x, y = line()
    y[7] = torch.nan
    with pytest.raises(ValueError, match=r"NaN.*\(7,\)"):
        point(linear_model, x, y)


def test_a_plates_own_subsample_keeps_latents_with_their_rows():
    def model(rows, y):
        with pyro.plate("rows", 6, subsample=rows):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    data = torch.arange(6), torch.linspace(-4, 4, 6)
    assert_close(
        point(model, *data, epochs=60, batch_size=2).median()["z"], data[1] / 2, atol=0.05, rtol=0
    )
    with pytest.raises(ValueError, match="create_plates"):
        fit(model, AutoNormal(model), data, epochs=1, batch_size=2)


def test_training_rows_latents_are_not_passed_off_as_new_rows():
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(x, 1.0)), 1.0), obs=y)

    x = torch.randn(8)
    guide = point(model, x, x + 2)
    assert_close(predict(model, guide, x).mean, x + 1, atol=0.01, rtol=0)
    with pytest.warns(UserWarning, match="'z' has a value for each row"):
        predict(model, guide, x + 1)
    with pytest.raises(ValueError, match="'z' has a value for each row"):
        predict(model, guide, x[:3])


def doubling(x, y=None):
    noise, slope = (
        pyro.sample("noise", dist.LogNormal(0.0, 1.0)),
        pyro.sample("slope", dist.Normal(0.0, 1.0)),
    )
    mean = pyro.deterministic("mean", slope * x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def test_stored_samples_are_checked_and_deterministic_sites_are_computed_again():
    x, samples = torch.arange(3.0), {"slope": torch.full((4,), 2.0), "mean": torch.zeros(4, 3)}
    fixed = poutine.condition(doubling, {"noise": torch.tensor(0.5)})
    assert_close(predict(fixed, samples, x).mean, 2 * x)
    with pytest.raises(ValueError, match="Did you mean 'slope'"):
        predict(fixed, {"slop": samples["slope"]}, x)
    with pytest.raises(ValueError, match="chains joined"):
        predict(fixed, {"slope": torch.ones(2, 3)}, x)
    with pytest.warns(UserWarning, match="lack 'noise'"):
        predict(doubling, samples, x, site="y")


def test_a_support_that_depends_on_a_latent_is_named():
    def model():
        pyro.sample("inner", dist.Uniform(0.0, 9 + pyro.sample("bound", dist.LogNormal(0.0, 0.1))))

    with pytest.warns(UserWarning, match="'inner' depends on another latent"):
        point(model, epochs=1)


def test_wake_sleep_is_refused():
    loss = ReweightedWakeSleep(2, vectorize_particles=False)
    with pytest.raises(ValueError, match="ReweightedWakeSleep"):
        loss.loss_and_grads(linear_model, EnsemblePatchGuide(linear_model, sigma=0.1), *line())


def test_a_default_device_does_not_move_what_belongs_on_the_cpu():
    (model, guide), (x, y) = classifier(), classes()
    expected = evaluate(model, guide, (x, y))
    with torch.device("meta"):
        assert evaluate(model, guide, (x, y)) == expected
        assert fit(model, guide, (x, y), epochs=2, holdout=0.2).nll[-1] < 2


def test_a_containers_memory_limit_is_read_under_either_cgroup_version(tmp_path, monkeypatch):
    (tmp_path / "v1").write_text("100")
    monkeypatch.setattr(
        "pyro_empatch._data.memory._CONTAINER_LIMITS", (tmp_path / "v2", tmp_path / "v1")
    )
    with pytest.raises(MemoryError):
        classifier()


def test_a_frame_that_was_refused_can_be_corrected():
    (x, y), pair = classes(), classifier()
    with pytest.raises(TypeError, match="dates"):
        fit(*pair, (frame(x).assign(day=pd.Timestamp("2020-01-01")), y), epochs=1)
    assert len(fit(*pair, (frame(x), y), epochs=1)) == 1


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="Linux alone has files without a name.")
def test_a_file_has_no_name_while_it_is_written(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(list(tmp_path.iterdir())))
    save(tmp_path / "fit", *classifier())
    assert seen == [[]] and (tmp_path / "fit").stat().st_size
