"""A fit's state survives what torch and Pyro ordinarily do to a module."""

import copy
import gc
import weakref

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.func import functional_call

from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.network import init_to_network
from pyro_empatch.prediction import calibrate
from pyro_empatch.training import DirectLoss

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    free_classifier,
    plain_fit,
    seeded_mean,
    small_net,
    state_of,
)
from .test_autoguide import OwnNetwork


def fitted(data, *args, **options):
    pair = classifier(*args, **options)
    fit(*pair, data, epochs=3)
    return pair


def auto_normal():
    model = classifier()[0]
    return model, AutoNormal(model, init_loc_fn=init_to_network, init_scale=0.01)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("guide_first", [False, True])
@pytest.mark.parametrize("per_example", [False, True])
def test_state_dicts_restore_a_fit_that_then_trains_on(assign, guide_first, per_example):
    x, y = data = classes()
    source, target = (fitted(data, coupling="joint", per_example=per_example) for _ in range(2))
    for own, other in list(zip(target, source, strict=True))[:: -1 if guide_first else 1]:
        own.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert_same(seeded_mean(*target, x), seeded_mean(*source, x))
    for pair in (source, target):
        torch.manual_seed(1)
        SVI(*pair, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO()).step(x, y)
    assert_same(state_of(*target), state_of(*source))


def test_state_dict_keeps_the_bootstraps_weights():
    data, pairs = classes(), []
    for _ in range(2):
        model = lift(small_net(nn.LayerNorm), "categorical", num_data=40, sites="all")
        pairs.append((model, EnsemblePatchGuide(model, sites="all", coupling="joint")))
        fit(*pairs[-1], data, epochs=2, lr=0.1, bootstrap=True)
    for source, target in zip(*pairs, strict=True):
        target.load_state_dict(source.state_dict())
    for pair in pairs:
        torch.manual_seed(1)
        fit(*pair, data, epochs=2, bootstrap=True, holdout=None)
    assert_same(*(state_of(*pair) for pair in pairs))


def test_functional_call_of_the_guide_takes_its_state_dict():
    _, guide = free_classifier(nn.LayerNorm, sigma=0)
    given = {k: torch.full_like(v, 7.0).requires_grad_() for k, v in guide.named_parameters()}
    weights, before = torch.eye(5)[2], copy.deepcopy(guide.state_dict())
    draws = functional_call(guide, given | {"weights": weights}, classes())
    assert all((value == 7).all() for value in draws.values())
    sum(value.sum() for value in draws.values()).backward()
    assert all(torch.equal(value.grad.flatten(1).mean(1), weights) for value in given.values())
    guide(None)
    torch.testing.assert_close(guide.state_dict(), before)


@pytest.mark.parametrize("per_example", [False, True])
def test_torch_func_gives_the_gradient_of_the_loss(per_example):
    data, loss = classes(), DirectLoss(*classifier(nn.LayerNorm, per_example=per_example))
    given = {name: value.detach().clone() for name, value in loss.named_parameters()}
    torch.manual_seed(1)
    gradients = torch.func.grad(lambda values: functional_call(loss, values, data))(given)
    torch.manual_seed(1)
    loss(*data).backward()
    expected = {
        k: torch.zeros_like(v) if v.grad is None else v.grad for k, v in loss.named_parameters()
    }
    torch.testing.assert_close(gradients, expected)


def test_calling_the_guide_keeps_each_components_statistics_and_a_step_drops_them():
    x, y = data = classes()
    model, guide = fitted(data, coupling="joint", per_example=False)
    before = seeded_mean(model, guide, x)
    guide(x)
    Trace_ELBO().loss(model.eval(), guide, x, y)
    assert_same(seeded_mean(model, guide, x), before)
    torch.testing.assert_close(seeded_mean(model.double(), guide, x).float(), before)
    assert "statistics.1.running_mean" in guide.double().state_dict()
    SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).step(x, y)
    assert "statistics.1.running_mean" not in guide.state_dict()


@pytest.mark.parametrize(
    "bad", [{"scheduler": "cosin"}, {"optimizer": lambda _: None}, {"checkpoint": __file__}]
)
def test_a_rejected_fit_changes_nothing(bad):
    data = classes()
    pair = fitted(data, coupling="joint")
    calibrate(*pair, data)
    before = state_of(*pair)
    with pytest.raises((ValueError, TypeError)):
        fit(*pair, data, epochs=1, bootstrap=True, **bad)
    assert_same(state_of(*pair), before)


def test_converted_and_replaced_layers_are_followed():
    x, _ = data = classes()
    model, guide = fitted(data)
    before = seeded_mean(model, guide, x)
    model.net = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model.net))
    assert_same(seeded_mean(model, guide, x), before)
    model, guide = classifier()
    model.net[0] = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 6))
    model.net[1] = nn.BatchNorm1d(6)
    start = model.net[0][1].weight.clone()
    fit(model, guide, data, epochs=2)
    assert (model.net[0][1].weight != start).all() and model.net[1].num_batches_tracked == 2
    assert_same(model.net[1].weight.detach(), guide.mean()["1.weight"])


@pytest.mark.parametrize(
    ("layer", "said"), [(nn.Linear(6, 9), r"\(9, 6\)"), (nn.Tanh(), "is gone")]
)
def test_a_site_that_no_longer_fits_is_named(layer, said):
    model, guide = classifier()
    model.net[3] = layer
    with pytest.raises(ValueError, match=f"layer '3' has changed since lift.*{said}"):
        predict(model, guide, classes()[0])


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("wrap", [lambda m: poutine.scale(m, 0.5), lambda m: lambda *a: m(*a)])
def test_a_wrapped_lifted_model_is_saved_whole(norm, wrap, tmp_path):
    x, _ = data = classes()
    first, second = [(wrap(m), g) for m, g in (classifier(norm), classifier(norm))]
    fit(*first, data, epochs=3)
    save(tmp_path / "fit", *first)
    load(tmp_path / "fit", *second)
    assert_same(seeded_mean(*second, x), seeded_mean(*first, x))


def own_network():
    model = OwnNetwork()
    return model, EnsemblePatchGuide(model)


@pytest.mark.parametrize("build", [classifier, auto_normal, own_network])
def test_a_deleted_fit_frees_its_tensors(build):
    x, y = classes()
    model, guide = build()
    fit(model, guide, (x, y), epochs=1)
    SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).step(x, y)
    predict(model, guide, x)
    tensors = [weakref.ref(p) for p in (*model.parameters(), *guide.parameters())]
    assert pyro.get_param_store()
    del model, guide
    gc.collect()
    gc.collect()
    assert not any(tensor() is not None for tensor in tensors) and not pyro.get_param_store()


def test_two_loaded_auto_normals_keep_their_own_weights(tmp_path):
    (x, y), expected = classes(), []
    for shift in range(2):
        fit(*(pair := auto_normal()), (x, (y + shift) % 3), epochs=5)
        save(tmp_path / str(shift), *pair)
        expected.append(seeded_mean(*pair, x))
    fresh = [auto_normal(), auto_normal()]
    for shift, pair in enumerate(fresh):
        load(tmp_path / str(shift), *pair)
    assert_same([seeded_mean(*pair, x) for pair in fresh], expected)


def test_a_loaded_param_store_reaches_predict_or_is_refused():
    x, _ = data = classes()
    plain_fit(*(pair := classifier(nn.LayerNorm)), data, epochs=2)
    expected, stored = seeded_mean(*pair, x), copy.deepcopy(pyro.get_param_store().get_state())
    plain_fit(*pair, data, epochs=3)
    pyro.get_param_store().set_state(stored)
    fresh = lift(small_net(nn.LayerNorm), "categorical", num_data=40)
    with pytest.raises(RuntimeError, match=r"cannot restore.*pyro_empatch\.load"):
        predict(fresh, EnsemblePatchGuide(fresh), x)
    assert_same(seeded_mean(*pair, x), expected)


def test_a_loaded_param_store_has_no_running_statistics():
    model, guide = classifier()
    Trace_ELBO().loss(model.eval(), guide, *classes())
    pyro.get_param_store().set_state(copy.deepcopy(pyro.get_param_store().get_state()))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"lacks running statistics.*load"):
            predict(model, guide, classes()[0])
