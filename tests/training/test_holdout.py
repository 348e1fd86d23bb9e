"""The spread, the final weights and the temperature, set from rows that training never sees."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict
from pyro_empatch.network import init_to_network
from pyro_empatch.prediction import calibrate

from ..scenarios import assert_same, fit, state_of

ROWS, HELD = 600, 60


def noisy(rows, noise=1.0):
    x = torch.randn(rows, 12)
    return x, (x[:, :3] + noise * torch.randn(rows, 3)).argmax(1)


def pair(width=64, rows=ROWS, likelihood="categorical", **options):
    torch.manual_seed(1)
    hidden = nn.Linear(12, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width)
    last = nn.Linear(width, 3 if likelihood == "categorical" else 1)
    model = lift(nn.Sequential(*hidden, nn.ReLU(), last), likelihood, num_data=rows)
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
        ({"num_components": 1, "gains": None}, {}, 0),
        ({}, {"holdout": None}, 0),
        ({}, {"holdout": 0.25}, 150),
    ],
)
def test_what_is_held_out(guide, options, held):
    seen, history = rows_trained(*pair(**guide), noisy(ROWS), **options)
    assert len(seen) == ROWS - held and history.held_out == held


@pytest.mark.parametrize(
    ("guide", "options"),
    [
        ({}, {}),
        ({"init_spread": 0.1}, {}),
        ({"init_loc_fn": init_to_network}, {}),
        ({"num_components": 1}, {}),
        ({"coupling": "unit"}, {}),
        ({"coupling": "joint"}, {"bootstrap": True}),
        ({}, {"patch_lr": 0.02}),
        ({}, {"optimizer": lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9)}),
        ({}, {"optimizer": lambda groups: torch.optim.AdamW(groups, 0.01, weight_decay=0)}),
        ({}, {"scheduler": lambda own: torch.optim.lr_scheduler.OneCycleLR(own, 0.02, 150)}),
        ({}, {"autocast": torch.bfloat16}),
    ],
    ids=lambda options: "-".join(options),
)
def test_no_option_switches_the_rest_of_the_recipe_off(guide, options):
    data, test, own = noisy(ROWS), noisy(2000), pair(**guide)
    history = fit(*own, data, epochs=30, **options)
    assert (
        history.held_out == HELD
        and history.sigma[-1] > 0.1
        and history.lr[-1] < 0.3 * max(history.lr)
    )
    assert own[0].likelihood.temperature != 1
    assert evaluate(*own, test)["nll"] < 0.95  # Without the recipe it is above 1.5.


def test_the_spread_grows_in_a_run_that_overfits_and_stays_small_in_one_that_cannot():
    data, held, test = noisy(ROWS), noisy(2000), noisy(3000)
    wide, narrow, quiet = pair(), pair(3), pair(sigma=1e-6, init_spread=0)
    grown = fit(*wide, data, epochs=60, holdout=held)
    assert grown.sigma[-1] > 0.25 and fit(*narrow, data, epochs=20, holdout=held).sigma[-1] < 0.06
    assert grown.sigma == pytest.approx([max(0.4 * spread, 1e-6) for spread in grown.spread])
    fit(*quiet, data, epochs=60, holdout=held)
    assert evaluate(*wide, test)["nll"] < evaluate(*quiet, test)["nll"] - 0.01
    assert calibrate(*wide, held) == pytest.approx(1, abs=0.05)


def test_the_spread_moves_halfway_to_the_mean_networks_gap():
    data, held, gaps = noisy(256), noisy(300), [0.0]

    def measure(epoch):
        epoch.guide.model.net.load_state_dict(epoch.guide.mean(), strict=False)
        with torch.no_grad():
            own, new = (nn.functional.cross_entropy(net.eval()(x), y) for x, y in (data, held))
        gaps.append((gaps[-1] + max(1 - float(own / new), 0)) / 2)

    model, guide = pair(rows=256)
    net = model.net
    history = fit(model, guide, data, epochs=9, holdout=held, callbacks=[measure])
    assert history.spread == pytest.approx(gaps[:-1], abs=1e-4) and gaps[-1] > 0.2


def test_a_density_whose_nll_is_negative_has_a_gap_too():
    def rows(count):
        x = torch.randn(count, 12)
        return x, 0.5 * x[:, 0] + 0.1 * torch.randn(count)

    history = fit(*pair(rows=200, likelihood="normal"), rows(200), epochs=250, holdout=rows(300))
    assert history.nll[-1] < 0 and history.sigma[-1] > 0.08


def test_sigma_is_constant_within_an_epoch_and_a_given_one_is_fixed():
    (model, guide), seen = pair(), []
    model.net[0].register_forward_hook(lambda own, *_: seen.extend([guide.sigma] * own.training))
    history = fit(model, guide, noisy(ROWS), epochs=6)
    assert seen[:30] == [sigma for sigma in history.sigma for _ in range(5)]
    assert len(set(history.sigma)) == 6
    for sigma in (0.02, {"*._in_gain": 0.2}):
        model, guide = pair(sigma=sigma)
        before = guide.sigmas
        assert fit(model, guide, noisy(ROWS), epochs=3).held_out == HELD
        assert guide.sigmas == before
    assert before["3._in_gain"] == 0.2 and before["5.weight"] == 1e-6


def test_the_draws_disagree_and_score_as_the_mean_network_does():
    (model, guide), (x, y) = pair(), noisy(3000)
    fit(model, guide, noisy(ROWS), epochs=40)
    prediction, logits = predict(model, guide, x), model.net(x) / model.likelihood.temperature
    assert -prediction.log_prob(y).mean() < nn.functional.cross_entropy(logits, y) + 0.005
    assert prediction.num_draws == 5 and prediction.disagreement.mean() > 1e-3
    far = predict(model, guide, 5 * x)
    assert far.disagreement.mean() > 3 * prediction.disagreement.mean()


def test_draws_are_narrowed_where_they_would_swamp_a_precise_fit():
    x = torch.randn(3000, 2)
    y = x[:, 0] + 0.003 * torch.randn(3000)
    model = lift(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), "normal", num_data=1000)
    fit(model, guide := EnsemblePatchGuide(model), (x[:1000], y[:1000]), epochs=60, lr=0.03)
    assert guide.sigma < 0.01
    assert evaluate(model, guide, (x[1000:], y[1000:]))["nll"] < math.log(0.003) + 2


@pytest.mark.parametrize(("rows", "folds"), [(499, 1), (200, 3)])
@pytest.mark.slow
def test_few_rows_all_train_and_folds_calibrate_them(rows, folds):
    x = torch.randn(2500, 12)
    y = 0.85 * x[:, 0] + 0.5 * torch.randn(2500)
    own = pair(rows=rows, likelihood="normal")
    history = fit(*own, (x[:rows], y[:rows]), epochs=120)
    assert (history.folds, history.held_out, len(history)) == (folds, 0, 120)
    assert evaluate(*own, (x[500:], y[500:]))["coverage"] == pytest.approx(0.9, abs=0.06)
    assert own[0].likelihood.temperature > 1.3


def test_trial_runs_leave_no_trace_in_the_weights_or_the_users_optimiser():
    data, states = noisy(100), []
    for holdout in ("auto", None):
        model, guide = pair(rows=100, gains=None)
        optimizer = torch.optim.Adam([*model.parameters(), *guide.parameters()], 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        options = {"optimizer": optimizer, "scheduler": scheduler, "average": False}
        fit(model, guide, data, epochs=5, holdout=holdout, **options)
        states.append(state_of(model.net, guide))
    assert_same(*states)


def test_a_callback_that_stops_early_gets_trials_of_its_own_length():
    data, temperatures = noisy(200, 0.3), []
    for epochs in (10, 40):
        model, guide = pair(rows=200, gains=None)
        fit(model, guide, data, epochs=epochs, callbacks=[lambda epoch: epoch.number == 3])
        temperatures.append(model.likelihood.temperature)
    assert temperatures[0] == temperatures[1] != 1


def test_rows_that_the_network_knew_before_do_not_make_it_surer():
    data, (model, guide) = noisy(ROWS), pair()
    fit(model, guide, data, epochs=60, holdout=None)
    fit(model, guide, data, epochs=1, lr=1e-4)
    assert model.likelihood.temperature >= 1
    model.likelihood.temperature.fill_(3.0)
    fit(model, guide, data, epochs=1, lr=1e-4)
    assert model.likelihood.temperature == pytest.approx(3)


@pytest.mark.parametrize(("rows", "likelihood"), [(ROWS, "categorical"), (90, "normal")])
@pytest.mark.parametrize("options", [{}, {"patience": 2, "validation": noisy(50)}], ids=len)
def test_a_run_resumes_to_the_end_of_an_unbroken_one(rows, likelihood, options, tmp_path):
    def run(stop=None, **more):
        own, interrupt = pair(rows=rows, likelihood=likelihood), lambda e: 1 / (e.number != stop)
        history = fit(*own, data, epochs=7, batch_size=30, callbacks=[interrupt], **options, **more)
        return state_of(*own), history

    (x, y), path = noisy(rows, 0.1), tmp_path / "run"
    data = x, y if likelihood == "categorical" else 500 + 40 * x[:, 0]
    with pytest.raises(ZeroDivisionError):
        run(2, checkpoint=path)
    resumed, unbroken = run(checkpoint=path), run()
    assert_same(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1] == run(checkpoint=path)[1]
    load(path, *(loaded := pair(rows=rows, likelihood=likelihood)))
    assert_same(state_of(*loaded), unbroken[0])


def test_a_stream_without_a_length_gets_the_schedule_and_the_spread():
    x, y = noisy(ROWS)

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    listed, held = list(zip(x.split(100), y.split(100), strict=True)), noisy(200)
    states = []
    for data in (listed, DataLoader(Stream(), 100, generator=torch.Generator())):
        history = fit(*(own := pair()), data, epochs=3, holdout=held)
        states.append(state_of(*own))
    torch.testing.assert_close(*states)
    assert history.sigma[-1] > 0.01


def test_an_augmenting_loader_has_a_smaller_gap():
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + 0.7 * torch.randn_like(x), y

    data = noisy(ROWS)
    plain, augmented = (fit(*pair(), own, epochs=20) for own in (data, Jittered(*data)))
    assert augmented.sigma[-1] < 0.5 * plain.sigma[-1] and augmented.held_out == HELD


def test_fit_says_in_one_line_what_it_held_out_and_chose(capsys):
    model, guide = pair()
    history = fit(model, guide, noisy(ROWS), epochs=2, progress=True)
    assert capsys.readouterr().err.splitlines()[-1] == history.summary
    facts = "60 of 600 rows", f"σ = {guide.sigma:.2g}", f"{float(model.likelihood.temperature):.3g}"
    assert all(fact in history.summary for fact in facts)
    assert "no rows" in fit(model, guide, noisy(ROWS), epochs=1, holdout=None).summary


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
    history = fit(model, guide, (x, y.where(torch.rand(ROWS) < 0.1, -100)), epochs=1)
    assert (history.held_out, history.folds) == (0, 3)


def test_components_that_are_whole_networks_get_no_spread():
    model = lift(pair()[0].net, "categorical", num_data=ROWS, sites="all")
    guide = EnsemblePatchGuide(model, sites="all", coupling="joint")
    assert not fit(model, guide, noisy(ROWS), epochs=2, holdout=0.1).spread


def test_a_loader_that_drops_short_batches_keeps_its_only_one():
    loader = DataLoader(TensorDataset(*noisy(ROWS)), ROWS, drop_last=True)
    seen, history = rows_trained(*pair(), loader)
    assert (len(seen), history.held_out, len(history)) == (ROWS - HELD, HELD, 2)
