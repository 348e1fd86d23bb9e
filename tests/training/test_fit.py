import copy
import functools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from models import CifarResNet
from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict
from pyro_empatch.network import init_to_network
from pyro_empatch.training import DirectLoss, randomise

from ..scenarios import (
    COUPLINGS,
    assert_same,
    choosing,
    classes,
    classifier,
    exact_posterior,
    fit,
    line,
    linear_model,
    plain_fit,
    regressor,
    small_net,
    state_of,
)


def sgd(lr):
    return lambda params: torch.optim.SGD(params, lr)


def points(model):
    own = (p for name, p in model.net.named_parameters() if name not in model.site_names)
    return [*own, *model.likelihood.parameters()]


def gradients(model, guide, loss):
    parameters = [*guide.parameters(), *points(model)]
    return torch.autograd.grad(loss, parameters)


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("density", ["component", "mixture"])
def test_direct_gradient_is_trace_elbos_for_the_same_draw(coupling, per_example, density):
    x, y = classes(13)
    options = {"sigma": 0.2, "weights": [0.1, 0.2, 0.3, 0.2, 0.2], "density": density}
    model, guide = classifier(coupling=coupling, per_example=per_example, **options)
    torch.manual_seed(1)
    expected = gradients(model, guide, Trace_ELBO().differentiable_loss(model, guide, x, y) / 40)
    torch.manual_seed(1)
    torch.testing.assert_close(gradients(model, guide, DirectLoss(model, guide)(x, y)), expected)


@pytest.mark.parametrize("likelihood", ["normal", "heteroscedastic"])
def test_a_step_of_fit_follows_that_gradient_and_spares_idle_components(likelihood):
    x, y = line()
    model, guide = regressor(likelihood, init_spread=0.3, gains=None)
    old_model, old_guide = copy.deepcopy((model, guide))
    plain_fit(model, guide, (x, y), epochs=1, optimizer=sgd(1.0))
    moved = map(torch.ne, guide.parameters(), old_guide.parameters())
    drawn = choosing(
        old_guide, [int(changed.flatten(1).any(1).int().argmax()) for changed in moved][::2]
    )
    loss = Trace_ELBO().differentiable_loss(old_model, drawn, x, y) / 40
    before = [*old_guide.parameters(), *points(old_model)]
    after = [*guide.parameters(), *points(model)]
    steps = [old - new for old, new in zip(before, after, strict=True)]
    torch.testing.assert_close(steps, gradients(old_model, old_guide, loss), atol=2e-5, rtol=1e-4)
    assert [int(step.flatten(1).any(1).sum()) for step in steps[:4]] == [1, 1, 1, 1]


@pytest.mark.parametrize("gains", ["auto", None])
@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("centre", ["zero", "start"])
def test_the_prior_that_the_optimiser_applies_is_that_of_the_loss(gains, per_example, centre):
    data, states = classes(), []
    for through_pyro in (False, True):
        torch.manual_seed(1)
        model = lift(small_net(), "categorical", num_data=40, prior_scale=0.3, prior_centre=centre)
        guide = EnsemblePatchGuide(model, gains=gains, per_example=per_example)
        hook = guide.register_forward_hook(lambda *_: None)
        if not through_pyro:
            hook.remove()
        plain_fit(model, guide, data, epochs=3, batch_size=10, accumulate=2, optimizer=sgd(0.2))
        states.append(state_of(model, guide))
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)


def test_a_callback_can_freeze_the_patch():
    (model, guide), kept = classifier(), []

    def freeze(epoch):
        kept.append(copy.deepcopy(guide.requires_grad_(False).components()))

    fit(model, guide, classes(), epochs=3, optimizer=sgd(0.2), patch_lr=0.2, callbacks=[freeze])
    assert_same(kept[0], kept[2])


@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_one_component_trains_as_plain_torch_does(clip_norm, double):
    x, y = classes()
    batches = list(zip(x.split(16), y.split(16), strict=True))
    model = lift(small_net(nn.LayerNorm), "categorical", num_data=40, prior_scale=0.5)
    net, guide = copy.deepcopy(model.net), EnsemblePatchGuide.map(model)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for inputs, labels in batches * 4:
        optimizer.zero_grad()
        penalty = sum(p.square().sum() for p in net.parameters()) / (2 * 0.25 * 40)
        (functional.cross_entropy(net(inputs), labels) + penalty).backward()
        nn.utils.clip_grad_norm_(net.parameters(), clip_norm or 1e9)
        optimizer.step()
        schedule.step()
    fit(model, guide, batches, epochs=4, clip_norm=clip_norm)
    torch.testing.assert_close(predict(model, guide, x).mean, net(x).softmax(1))


def test_a_mixtures_rate_is_constant_and_then_falls_and_the_optimiser_keeps_its_own():
    model, guide = classifier()
    optimizer = torch.optim.SGD([*model.parameters(), *guide.parameters()], 0.4)
    expected = pytest.approx([0.4] * 17 + [0.3, 0.2, 0.1])
    assert plain_fit(model, guide, classes(), epochs=20, optimizer=optimizer).lr == expected
    assert optimizer.param_groups[0]["lr"] == 0.4
    assert plain_fit(model, guide, classes(), epochs=20, lr=0.4).lr == expected


def test_accumulated_batches_equal_one_large_batch_a_short_one_included():
    data, states = classes(), []
    for options in ({"batch_size": 40}, {"batch_size": 17, "accumulate": 3}):
        torch.manual_seed(1)
        pair = classifier(nn.LayerNorm, num_components=1, gains=None)
        history = fit(*pair, data, epochs=3, optimizer=sgd(0.5), **options)
        states.append((state_of(*pair), history.loss, history.nll))
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-5)


def plate_scaled(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("data", 40, subsample_size=len(x)):
        pyro.sample("obs", dist.Normal(x @ w, 0.5), obs=y)


@pytest.mark.parametrize("model", [linear_model, plate_scaled])
def test_a_hand_written_models_minibatches_are_scaled_once(model):
    x, y = line()
    x = x / 10  # So that the prior matters.
    guide = EnsemblePatchGuide.map(model)
    fit(model, guide, (x, y), epochs=200, lr=0.5, batch_size=17, accumulate=3)
    torch.testing.assert_close(guide.median()["w"], exact_posterior(x, y)[0], atol=5e-3, rtol=0)


def test_minibatches_of_local_latents_are_refused():
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1), obs=y)

    with pytest.raises(ValueError, match="'z' has a value for each row"):
        fit(model, EnsemblePatchGuide(model), (torch.randn(8),), epochs=1, batch_size=4)


def test_pyros_own_guides_train_and_stay_apart():
    x, y = line()
    first, second = AutoDelta(linear_model), AutoDelta(linear_model)
    fit(linear_model, first, (x, y), epochs=200, lr=0.1)
    fit(linear_model, second, (x, -y), epochs=200, lr=0.1)
    mean = exact_posterior(x, y)[0]
    torch.testing.assert_close(first.median(x, y)["w"], mean, atol=1e-3, rtol=0)
    torch.testing.assert_close(second.median(x, y)["w"], -mean, atol=1e-3, rtol=0)

    data, model = classes(), classifier()[0]
    guide = AutoNormal(model, init_loc_fn=init_to_network, init_scale=0.01)
    history = fit(model, guide, data, epochs=60, lr=0.05)
    assert evaluate(model, guide, data)["accuracy"] > 0.9 and history.nll[-1] < history.loss[-1] - 1


def test_early_stopping_ends_with_the_best_weights():
    (x, y), states = classes(), []
    model, guide = classifier()
    history = plain_fit(
        model,
        guide,
        (x, y),
        epochs=50,
        validation=(x, (y + 1) % 3),
        patience=3,
        callbacks=[lambda epoch: states.append(state_of(epoch.model, epoch.guide))],
    )
    assert history.stopped_early and history.best_epoch == np.argmin(history["val_nll"])
    assert len(history.to_frame()) == len(history) == history.best_epoch + 4
    written = {f"net.{site}": mean for site, mean in guide.mean().items() if "._" not in site}
    assert_same(state_of(model, guide), states[history.best_epoch] | written)


def test_validation_does_not_change_training_and_callbacks_can_stop_it():
    data, states = classes(), []
    for validation in (None, data):
        torch.manual_seed(1)
        pair = classifier()
        history = fit(
            *pair, data, epochs=9, validation=validation, callbacks=[lambda e: e.number == 2]
        )
        states.append(state_of(*pair))
    assert len(history) == 3
    assert_same(*states)


@pytest.mark.parametrize(
    ("interval", "rates"), [("step", [1, 1 / 4, 1 / 16]), ("epoch", [1, 1 / 2, 1 / 4])]
)
def test_the_users_own_optimiser_and_scheduler(interval, rates):
    model, guide = classifier()
    optimizer = torch.optim.SGD([*model.parameters(), *guide.parameters()], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"optimizer": optimizer, "scheduler": scheduler, "scheduler_interval": interval}
    assert fit(model, guide, classes(), epochs=3, batch_size=20, **options).lr == rates


def test_the_progress_bar_shows_the_data_term(capsys):
    history = fit(*classifier(), classes(), epochs=2, progress=True)
    assert f"nll={history.nll[-1]:.3g}" in capsys.readouterr().err


def image_pair(device="cpu", layout=torch.contiguous_format):
    torch.manual_seed(1)
    model = lift(CifarResNet(8, 3, 2).to(device, memory_format=layout), "categorical", num_data=16)
    return model, EnsemblePatchGuide(model)


def test_channels_last_and_bfloat16_follow_the_plain_run():
    data = torch.randn(16, 2, 8, 8), torch.randint(3, (16,))
    plain = fit(*image_pair(), data, epochs=3, optimizer=sgd(0.05)).loss
    model, guide = image_pair(layout=torch.channels_last)
    assert fit(model, guide, data, epochs=3, optimizer=sgd(0.05)).loss == pytest.approx(
        plain, rel=1e-4
    )
    assert model.net.stem[0].weight.is_contiguous(memory_format=torch.channels_last)
    mixed = fit(*image_pair(), data, epochs=3, optimizer=sgd(0.05), autocast=torch.bfloat16).loss
    assert mixed != plain and mixed == pytest.approx(plain, rel=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("per_example", [False, True])
def test_compiled_loss_has_the_same_gradient_and_keeps_drawing(per_example):
    x, y = classes()
    model, guide = classifier(per_example=per_example)
    loss = DirectLoss(model, guide)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    for seed in range(3):
        torch.manual_seed(seed)
        expected = gradients(model, guide, loss(x, y))
        torch.manual_seed(seed)
        torch.testing.assert_close(gradients(model, guide, compiled(x, y)), expected)
    assert model.net[1].num_batches_tracked == 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_fit_compiles_once_and_trains_to_the_same_weights(monkeypatch):
    graphs, data, held, states = [], classes(), classes(), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    for compiled in (False, True):
        torch.manual_seed(1)
        fit(*(pair := classifier()), data, epochs=3, batch_size=20, holdout=held, compile=compiled)
        states.append(pair[1].components())
    assert len(graphs) == 1
    torch.testing.assert_close(*states)


def test_randomised_direct_and_stock_gradients_agree():
    (x, y), rows = classes(13), torch.arange(5, 18)
    for per_example in (False, True):
        model, guide = classifier(coupling="joint", sigma=0.1, per_example=per_example)
        stock = randomise(model, guide, bootstrap=True, anchor=True)
        torch.manual_seed(1)
        loss = Trace_ELBO().differentiable_loss(stock, guide, x, y, rows=rows)
        expected = gradients(model, guide, loss / 40)
        direct = DirectLoss(model, guide, bootstrap=True, anchor=True)
        torch.manual_seed(1)
        torch.testing.assert_close(gradients(model, guide, direct(x, y, rows)), expected)


def as_dicts(x, y):
    return DataLoader([{"features": a, "label": b} for a, b in zip(x, y, strict=True)], 64)


FORMS = {
    "numpy float64": lambda x, y: (x.double().numpy(), y.numpy()),
    "reversed and read-only": lambda x, y: (
        x.flip(0).numpy()[::-1],
        np.broadcast_to(y.numpy(), y.shape),
    ),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    "nullable pandas": lambda x, y: (
        pd.DataFrame(x.numpy()).convert_dtypes(),
        pd.DataFrame(y.numpy()),
    ),
    "whole numbers": lambda x, y: (x.long().numpy(), y.int()),
    "unsigned targets": lambda x, y: (x, y.numpy().astype("uint16")),
    "scipy sparse": lambda x, y: (scipy.sparse.csr_matrix(x), y),
    "torch sparse": lambda x, y: (x.to_sparse(), y),
    "column of targets": lambda x, y: [x, y[:, None].float()],
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "data set": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x.double(), y), 64),
    "loader of dicts": as_dicts,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("likelihood", ["categorical", "normal"])
def test_ordinary_input_gives_the_same_result(form, likelihood):
    x, y = classes()
    x, results = (3 * x).round(), []
    for data in ((x, y), FORMS[form](x, y)):
        torch.manual_seed(1)
        model = lift(
            small_net(outputs=3 if likelihood == "categorical" else 1), likelihood, num_data=40
        )
        guide = EnsemblePatchGuide.map(model)
        fit(model, guide, data, epochs=3, optimizer=sgd(0.1))
        inputs = data[0] if isinstance(data, tuple | list) else data
        results.append((evaluate(model, guide, data), predict(model, guide, inputs).mean))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("loader", [False, True])
def test_a_last_batch_of_one_row_with_batch_norm(loader):
    x, y = classes(41)
    model, guide = classifier(rows=41)
    data = DataLoader(TensorDataset(x, y), 20, shuffle=True) if loader else (x, y)
    history = fit(model, guide, data, epochs=20, lr=0.03, batch_size=20)
    assert history.nll[-1] < 0.7 * history.nll[0]


def spoiled(x, value):
    x = x.clone().float()
    x[17] = value
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (spoiled(x, torch.nan), y), r"NaN or infinite.*\(17, 0\)"),
        (lambda x, y: (x, spoiled(y, torch.inf)), "NaN or infinite"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
        (lambda x, y: (x, y[:-1]), r"different lengths: \[40, 39\]"),
        (lambda x, y: (x, spoiled(y, 3)), "label 3.0 is out of range"),
        (lambda x, y: (x, spoiled(y, -1).long()), "label -1"),
        (lambda x, y: (x, spoiled(y, 0.5)), "whole numbers"),
        (lambda x, y: (x, 1 - functional.one_hot(y)), "sum to 1"),
        (lambda x, y: (x[:30], y[:30]), "num_data=40, but the data have 30"),
        (lambda x, y: DataLoader(TensorDataset(x[:30], y[:30])), "num_data=30"),
        (lambda x, y: iter([(x, y)]), "exhausted"),
        (lambda x, y: x, "no targets"),
        (lambda x, y: (x, np.array(["a"] * 40)), "not all numbers"),
        (lambda x, y: (x, ["a"] * 40), "must be numbers"),
    ],
)
def test_bad_data_are_refused_before_anything_changes(change, message):
    pair = classifier()
    before = state_of(*pair)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(*pair, change(*classes()), epochs=2, batch_size=8)
    assert_same(state_of(*pair), before)


def test_an_iterator_serves_one_epoch_and_then_is_exhausted():
    (x, y), (model, guide) = classes(), classifier()
    stream = zip(x.split(10), y.split(10), strict=True)
    fit(model, guide, stream, epochs=1)
    assert model.net[1].num_batches_tracked == 4
    with pytest.raises(ValueError, match="exhausted"):
        evaluate(model, guide, stream)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"lr": -1}, "lr must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": 2}, "needs validation"),
        ({"scheduler": "linear"}, "scheduler must be"),
        ({"bootstrap": True}, "coupling='joint'"),
        ({"anchor": True}, "coupling='joint'"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "none of the guide's parameters"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(*classifier(), classes(), **{"epochs": 1, **options})


def test_a_loss_that_diverges_leaves_the_last_good_state():
    data, states = classes(), []
    model, guide = classifier(init_spread=0.3)

    def sabotage(epoch):
        states.append(copy.deepcopy(guide.components()))
        if epoch.number == 2:
            epoch.optimizer.param_groups[0]["lr"] = 1e30

    with pytest.raises(FloatingPointError, match=r"epoch 4.*last good state"):
        fit(model, guide, data, epochs=9, optimizer=sgd(0.1), callbacks=[sabotage])
    assert_same(guide.components(), states[2])
    assert evaluate(model, guide, data)["nll"] < 2


def test_ctrl_c_in_the_middle_of_a_step_leaves_a_usable_guide():
    data, (model, guide) = classes(), classifier()
    originals = dict(model.named_parameters())

    def interrupt(*_):
        if model.net[1].num_batches_tracked == 30:
            raise KeyboardInterrupt

    hook = model.net[2].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, guide, data, epochs=100, holdout=None, lr=0.05)
    hook.remove()
    assert all(p is originals[name] for name, p in model.named_parameters())
    assert evaluate(model, guide, data)["accuracy"] > 0.8


def test_adafactors_relative_steps_move_the_patch_as_far_as_plain_weights():
    (x, y), (model, guide) = classes(), classifier()
    net, start = copy.deepcopy(model.net), model.net[3].weight.detach().clone()
    optimizer = torch.optim.Adafactor(net.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    plain_fit(model, guide, (x, y), epochs=30, optimizer=torch.optim.Adafactor, scheduler=None)
    ours, plain = ((w - start).norm().item() for w in (guide.mean()["3.weight"], net[3].weight))
    assert ours == pytest.approx(plain, rel=0.3)
