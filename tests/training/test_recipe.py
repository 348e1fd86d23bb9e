"""``Recipe`` round loops that the user writes."""

import copy
import io
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from models import mlp
from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save
from pyro_empatch.network import init_to_network
from pyro_empatch.training import DirectLoss, Recipe

from ..scenarios import assert_same, classes, classifier, fit, line, prices, regressor, state_of


def noisy_classes(rows):
    x, y = classes(rows, 12)
    return x, y.where(torch.rand(rows) > 0.25, torch.randint(3, (rows,)))


def wide_pair(rows):
    model = lift(mlp(12, 64, 64, 3, batch_norm=True), "categorical", num_data=rows)
    return model, EnsemblePatchGuide(model)


def svi_step(model, guide, lr=0.01):
    return SVI(model, guide, pyro.optim.Adam({"lr": lr}), Trace_ELBO()).step


def torch_step(model, guide, optimizer=None):
    loss = DirectLoss(model, guide)
    optimizer = optimizer or torch.optim.Adam(loss.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()

    return step


def run(recipe, step, x, y, size=10, after_step=lambda: None):
    with recipe:
        for _ in recipe:
            for rows in torch.randperm(len(x)).split(size):
                step(x[rows], y[rows])
                after_step()
    return recipe


def rates_of(optimizer):
    """The list of the rates at which the optimiser's steps are taken."""
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


def falling(rate, steps):
    return [rate * min(5 * (1 - step / steps), 1) for step in range(steps)]


@pytest.mark.parametrize("make_step", [svi_step, torch_step])
def test_a_users_loop_gets_what_fit_gets(make_step):
    train, held, test = noisy_classes(200), noisy_classes(150), noisy_classes(3000)
    fit(*(fitted := wide_pair(200)), train, holdout=held, epochs=25, batch_size=50)
    pair, bare = wide_pair(200), wide_pair(200)
    recipe = run(Recipe(*pair, train, holdout=held, epochs=25), make_step(*pair), *train, 50)
    step = make_step(*bare)
    for rows in torch.randint(200, (100, 50)):
        step(train[0][rows], train[1][rows])
    ours, fits, alone = (evaluate(*candidate, test)["nll"] for candidate in (pair, fitted, bare))
    assert ours == pytest.approx(fits, abs=0.04) and ours < alone - 0.3
    assert max(recipe.noise.sigmas) > 0.1 > min(recipe.noise.sigmas)
    assert "temperature" in recipe.summary and not pair[0].net.training
    assert predict(*pair, 30 * test[0][:20]).unfamiliarity.median() > 0.9


def test_with_the_same_batches_and_optimiser_it_is_fit():
    train, held = classes(), classes()
    first = classifier()
    second = copy.deepcopy(first)
    torch.manual_seed(1)
    sgd = lambda parameters: torch.optim.SGD(parameters, 0.2)  # noqa: E731
    fit(*first, train, holdout=held, epochs=9, batch_size=10, optimizer=sgd)
    torch.manual_seed(1)
    step = torch_step(*second, sgd(DirectLoss(*second).parameters()))
    with Recipe(*second, train, holdout=held, epochs=9, batch_size=10) as recipe:
        for _ in recipe:
            for batch in recipe.batches():
                step(*batch)
    torch.testing.assert_close(state_of(*first), state_of(*second), atol=1e-4, rtol=1e-3)


def test_the_rate_falls_in_each_of_pyros_optimisers_and_in_no_other():
    (x, y), pair, rates = classes(), classifier(), {}
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5)
    recipe = Recipe(*pair, (x, y), epochs=5)
    with recipe:
        step = svi_step(*pair)
        for _ in recipe:
            note = lambda o, *_: rates.setdefault(o, []).append(o.param_groups[0]["lr"])  # noqa: E731
            with register_optimizer_step_pre_hook(note):
                for rows in torch.arange(40).split(10):
                    step(x[rows], y[rows])
                    other.step()
    assert rates.pop(other) == [0.5] * 20 and len(rates) > 3
    for optimizer, used in rates.items():
        assert used == pytest.approx(falling(0.01, 20))
        assert optimizer.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("options", [{"total_steps": 20}, {"batch_size": 2}])
def test_the_rate_falls_in_a_single_epoch_whose_length_is_known(options):
    data, pair = classes(), classifier()
    rates = rates_of(optimizer := torch.optim.SGD(DirectLoss(*pair).parameters(), 0.01))
    run(Recipe(*pair, data, epochs=1, **options), torch_step(*pair, optimizer), *data, 2)
    assert rates == pytest.approx(falling(0.01, 20))


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_rate_that_the_user_schedules_is_left_alone(by_hand):
    data, pair = classes(), classifier()
    rates = rates_of(optimizer := torch.optim.SGD(DirectLoss(*pair).parameters(), 0.1))
    group = optimizer.param_groups[0]
    if by_hand:
        lower = lambda: group.update(lr=0.9 * group["lr"])  # noqa: E731
    else:
        lower = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step
    run(Recipe(*pair, data, epochs=5), torch_step(*pair, optimizer), *data, after_step=lower)
    assert rates == pytest.approx([0.1 * 0.9**step for step in range(20)])


def test_clipped_adams_own_decay_is_left_alone():
    data, pair = classes(), classifier()
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.9})
    recipe = run(Recipe(*pair, data, epochs=5), SVI(*pair, optimizer, Trace_ELBO()).step, *data)
    assert recipe.lr == pytest.approx(0.1 * 0.9**19)
    for inner in optimizer.optim_objs.values():
        assert inner.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**20)


def test_without_held_out_rows_it_ends_midway_to_the_average_of_every_fourth_step():
    data, pair, iterates = classes(), classifier(nn.LayerNorm), []
    weight = pair[0].net[0].weight
    note = lambda: iterates.append(weight.detach().clone())  # noqa: E731
    recipe = run(Recipe(*pair, data, epochs=6), svi_step(*pair), *data, after_step=note)
    counts = torch.tensor([t * (t + 1.0) for t in range(1, 7)])
    average = torch.tensordot(counts / counts.sum(), torch.stack(iterates[3::4]), 1)
    torch.testing.assert_close(weight.detach(), (average + iterates[-1]) / 2)
    assert "nothing is calibrated" in recipe.summary


def test_svi_learns_targets_in_their_own_units():
    train, pair = prices(400), regressor(rows=400)
    run(Recipe(*pair, train, holdout=prices(200), epochs=15), svi_step(*pair, 0.03), *train, 50)
    scores = evaluate(*pair, prices(2000))
    assert scores["rmse"] == pytest.approx(2000, rel=0.15)
    assert scores["coverage"] == pytest.approx(0.9, abs=0.04)


def test_a_fit_that_is_saved_inside_an_epoch_is_in_the_targets_units(tmp_path):
    (x, y), pair, other = prices(40), regressor(), regressor()
    step = svi_step(*pair)
    with Recipe(*pair, (x, y), epochs=1) as recipe:
        for _ in recipe:
            step(x, y)
            save(tmp_path / "fit", *pair)
            during = predict(*pair, x).mean
    load(tmp_path / "fit", *other)
    torch.testing.assert_close(predict(*other, x).mean, during)
    assert during.mean() == pytest.approx(30_000, rel=0.2)


@pytest.mark.parametrize(("make", "rows"), [(classifier, classes), (regressor, prices)])
def test_a_run_resumed_from_state_dicts_ends_as_an_unbroken_one(make, rows):
    (x, y), held, file = rows(40), rows(60), io.BytesIO()

    def train(seed, resume):
        torch.manual_seed(seed)
        loss = DirectLoss(*(pair := make()))
        optimizer = torch.optim.Adam(loss.parameters(), 0.03)
        recipe, step = Recipe(*pair, (x, y), holdout=held, epochs=10), torch_step(*pair, optimizer)
        parts = [loss, optimizer, recipe]
        for part, state in zip(parts, torch.load(file) if resume else (), strict=resume):
            part.load_state_dict(state)
        with recipe:
            for epoch in recipe:
                torch.manual_seed(epoch)
                for batch in torch.randperm(40).split(10):
                    step(x[batch], y[batch])
                if epoch == 5 and not resume:
                    torch.save([part.state_dict() for part in parts], file)
                    file.seek(0)
        return state_of(*pair), recipe.noise, recipe.summary

    unbroken, resumed = train(0, resume=False), train(1, resume=True)
    torch.testing.assert_close(resumed[0], unbroken[0], atol=1e-5, rtol=1e-4)
    assert resumed[1].sigmas == pytest.approx(unbroken[1].sigmas, rel=1e-3)


def test_it_follows_a_module_that_is_moved_after_it_was_built():
    data, held, first = classes(), classes(), classifier()
    second = copy.deepcopy(first)
    for pair, early in ((first, True), (second, False)):
        torch.manual_seed(1)
        loss = DirectLoss(*pair).to(torch.float64 if early else torch.float32)
        recipe = Recipe(*pair, data, holdout=held, epochs=9)
        loss.double()
        run(recipe, torch_step(*pair), *data)
    assert second[0].net[0].weight.dtype == torch.float64
    torch.testing.assert_close(state_of(*first), state_of(*second), atol=1e-6, rtol=1e-5)


def test_a_share_is_held_out_only_of_the_recipes_own_batches():
    (x, y), pair, seen = classes(100), classifier(rows=100), set()
    with pytest.raises(RuntimeError, match=r"Train on recipe\.batches"):
        run(Recipe(*pair, (x, y), holdout=0.2, epochs=2), svi_step(*pair), x, y)
    step = svi_step(*pair)
    with Recipe(*pair, (x, y), holdout=0.2, epochs=2, batch_size=16) as recipe:
        for _ in recipe:
            for inputs, labels in recipe.batches():
                seen.update(inputs[:, 0].tolist())
                step(inputs, labels)
    assert len(seen) == 80 and "Held out 20 of 100" in recipe.summary


def test_an_error_in_the_loop_leaves_no_hook_and_the_targets_units():
    (x, y), pair = prices(40), regressor()
    rates = rates_of(optimizer := torch.optim.SGD(DirectLoss(*pair).parameters(), 1e-9))
    step = torch_step(*pair, optimizer)
    with pytest.raises(KeyboardInterrupt), Recipe(*pair, (x, y), epochs=1, total_steps=9) as recipe:
        for _ in recipe:
            for _ in range(9):
                step(x, y)
            raise KeyboardInterrupt
    step(x, y)
    assert rates[-2] < rates[-1] == 1e-9
    assert not any(layer._forward_hooks for layer in pair[0].net.modules())
    assert pair[0].net(x).mean().item() == pytest.approx(30_000, rel=0.2)


def test_leaving_the_loop_early_still_finishes():
    data, pair = classes(), classifier()
    step = svi_step(*pair)
    with Recipe(*pair, data, holdout=classes(), epochs=100) as recipe:
        for epoch in recipe:
            step(*data)
            if epoch == 2:
                break
    assert recipe.clock.steps == 3 and pair[0].likelihood.temperature != 1


def test_a_loop_whose_steps_it_cannot_see_is_not_passed_off_as_trained():
    data, pair = classes(), classifier()
    with pytest.raises(RuntimeError, match="No optimiser"):
        run(Recipe(*pair, data, epochs=2), svi_step(*classifier()), *data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": "auto"}, "cannot hold out rows"),
        ({"epochs": 0}, "epochs"),
        ({"scheduler": "linear"}, "scheduler"),
        ({"data": iter([classes()])}, "use up an iterator"),
        ({"data": classes(50)}, "num_data=40"),
    ],
)
def test_bad_options_are_refused_before_the_loop(options, message):
    with pytest.raises(ValueError, match=message):
        Recipe(*classifier(), **{"data": classes(), "epochs": 1} | options)


def test_it_calibrates_one_of_pyros_own_guides():
    train, model = noisy_classes(100), lift(mlp(12, 64, 3), "categorical", num_data=100)
    guide = AutoNormal(model, init_loc_fn=init_to_network, init_scale=1e-3)
    recipe = Recipe(model, guide, train, holdout=noisy_classes(200), epochs=60)
    run(recipe, svi_step(model, guide, 0.03), *train, 100)
    assert model.likelihood.temperature > 1.5
    assert evaluate(model, guide, noisy_classes(1000))["nll"] < math.log(3) - 0.1


class SampledNetwork(PyroModule):
    """As in Pyro's tutorials: every weight is a ``PyroSample``, and so is the noise's scale."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = PyroModule[nn.Linear](10, 40), PyroModule[nn.Linear](40, 1)
        for layer in (self.hidden, self.out):
            shape = layer.weight.shape
            layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand(shape).to_event(2))
            layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand(shape[:1]).to_event(1))

    def forward(self, x, y=None):
        mean = self.out(self.hidden(x).tanh()).squeeze(-1)
        scale = pyro.sample("scale", dist.LogNormal(-1.0, 0.3))
        with pyro.plate("rows", len(x)):
            return pyro.sample("obs", dist.Normal(mean, scale), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("own_loop", [False, True])
def test_a_pyro_modules_bands_cover_and_are_saved(own_loop, tmp_path):
    train, test = line(200, 10), line(2000, 10)
    guide = EnsemblePatchGuide(model := SampledNetwork())
    if own_loop:
        recipe = Recipe(model, guide, train, holdout=line(150, 10), epochs=600)
        run(recipe, svi_step(model, guide, 0.02), *train, 200)
    else:
        fit(model, guide, train, epochs=600, lr=0.02)
    scores = evaluate(model, guide, test)
    assert scores["coverage"] == pytest.approx(0.9, abs=0.05)
    save(tmp_path / "fit", model, guide)
    loaded = EnsemblePatchGuide(other := SampledNetwork())
    load(tmp_path / "fit", other, loaded)
    assert_same(evaluate(other, loaded, test), scores)
    fit(model, guide, train, epochs=300, lr=0.02, holdout=None)
    assert evaluate(model, guide, test)["coverage"] < 0.8
