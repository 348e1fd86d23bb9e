"""The spread and the temperature, set from rows that training never sees."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, save
from pyro_empatch.prediction import calibrate

from ..scenarios import assert_same, fit, state_of

ROWS, HELD = 600, 60


def noisy(rows, noise=1.0):
    x = torch.randn(rows, 12)
    return x, (x[:, :3] + noise * torch.randn(rows, 3)).argmax(1)


def pair(width=64, **options):
    torch.manual_seed(1)
    hidden = nn.Linear(12, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width)
    model = lift(
        nn.Sequential(*hidden, nn.ReLU(), nn.Linear(width, 3)), "categorical", num_data=ROWS
    )
    return model, EnsemblePatchGuide(model, **options)


def rows_trained(model, guide, data, **options):
    seen = set()
    model.net[0].register_forward_pre_hook(
        lambda layer, args: seen.update(args[0][:, 0].tolist() if layer.training else ())
    )
    return seen, fit(model, guide, data, epochs=2, **options)


def test_every_container_holds_out_the_same_rows_and_never_trains_on_them():
    data = noisy(ROWS)
    rows = TensorDataset(*data)
    seen, history = rows_trained(*pair(), data)
    assert len(seen) == ROWS - HELD and history.held_out == HELD
    sampled = DataLoader(rows, 50, sampler=SubsetRandomSampler(range(ROWS)))
    for other in (rows, DataLoader(rows, 50, shuffle=True), sampled):
        assert rows_trained(*pair(), other)[0] == seen


@pytest.mark.parametrize(
    ("guide", "options", "held"),
    [
        ({"init_spread": 0.2}, {}, 0),
        ({"num_components": 1}, {}, 0),
        ({}, {"holdout": None}, 0),
        ({"init_spread": 0.2}, {"holdout": 0.25}, 150),
    ],
)
def test_what_is_held_out(guide, options, held):
    seen, history = rows_trained(*pair(**guide), noisy(ROWS), **options)
    assert len(seen) == ROWS - held and history.held_out == held and not history.spread


def test_the_spread_grows_in_a_run_that_overfits_and_shrinks_in_one_that_cannot():
    data, held, test = noisy(ROWS), noisy(2000), noisy(3000)
    wide, narrow, fixed = pair(), pair(3), pair(init_spread=0.3)
    grown = fit(*wide, data, epochs=60, holdout=held).spread
    shrunk = fit(*narrow, data, epochs=20, holdout=held).spread
    assert grown[-1] > 0.45 and shrunk[-1] < 0.15
    real = narrow[1].components()["3._in_gain"].std(0, correction=0).mean().item()
    assert real == pytest.approx(shrunk[-1], abs=0.04)
    fit(*fixed, data, epochs=60)
    assert evaluate(*wide, test)["nll"] < evaluate(*fixed, test)["nll"] - 0.1
    assert calibrate(*wide, held) == pytest.approx(1, abs=0.05)


def test_rows_that_the_network_knows_are_not_held_out_unless_they_were_before(tmp_path):
    data, (model, guide), loaded = noisy(ROWS, 0.1), pair(), pair()
    fit(model, guide, data, epochs=10)
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", *loaded)
    assert fit(*loaded, data, epochs=1).held_out == HELD
    model, guide = pair()
    fit(model, guide, data, epochs=10, holdout=None)
    assert fit(model, guide, data, epochs=1).held_out == 0


def test_a_steered_run_resumes_to_the_end_of_an_unbroken_one(tmp_path):
    def run(stop=None, **options):
        fit(
            *(own := pair()),
            data,
            epochs=7,
            callbacks=[lambda e: 1 / (e.number != stop)],
            **options,
        )
        return state_of(*own)

    data, path = noisy(ROWS, 0.1), tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        run(3, checkpoint=path)
    assert_same(run(checkpoint=path), unbroken := run())
    load(path, *(loaded := pair()))
    assert_same(state_of(*loaded), unbroken)


def test_calibrate_finds_a_spread_again_after_it_was_blown_up():
    data, held, (model, guide) = noisy(ROWS, 0.3), noisy(1000, 0.3), pair(init_spread=0.2)
    fit(model, guide, data, epochs=8)
    calibrate(model, guide, held)
    good, gains = evaluate(model, guide, held)["nll"], guide.components()["1.weight"].detach()
    centre, spread = gains.mean(0), gains.std(0).mean()
    gains.lerp_(centre, -7)
    calibrate(model, guide, held)
    assert evaluate(model, guide, held)["nll"] > good + 0.03
    calibrate(model, guide, held, spread=True)
    assert evaluate(model, guide, held)["nll"] < good + 0.01 and gains.std(0).mean() < 5 * spread
    torch.testing.assert_close(gains.mean(0), centre)


@pytest.mark.parametrize("holdout", [1.0, -0.1, "all"])
def test_a_bad_share_is_refused(holdout):
    with pytest.raises(ValueError, match="holdout must be"):
        fit(*pair(), noisy(ROWS), epochs=1, holdout=holdout)


def test_a_share_of_a_list_of_batches_is_refused():
    x, y = noisy(ROWS)
    with pytest.raises(ValueError, match=r"holdout=\(x, y\)"):
        fit(*pair(), list(zip(x.split(100), y.split(100), strict=True)), epochs=1, holdout=0.1)


def test_held_out_rows_are_checked_before_training_and_need_labels():
    (x, y), (model, guide) = noisy(ROWS), pair()
    before = state_of(model, guide)
    for labels, message in ((y + 1, "out of range"), (0 * y - 100, "missing")):
        with pytest.raises(ValueError, match=message):
            fit(model, guide, (x, y), epochs=1, holdout=(x, labels))
    assert_same(state_of(model, guide), before)
    assert fit(model, guide, (x, y.where(torch.rand(ROWS) < 0.1, -100)), epochs=1).held_out == 0


def test_components_that_are_whole_networks_are_not_steered():
    model = lift(pair()[0].net, "categorical", num_data=ROWS, sites="all")
    guide = EnsemblePatchGuide(model, sites="all", coupling="joint")
    assert not fit(model, guide, noisy(ROWS), epochs=2, holdout=0.1).spread
