"""Pyro's param store restores a fit, or the next use says that it cannot."""

import copy
import gc

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, JitTrace_ELBO, Predictive, Trace_ELBO
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, fit, predict, sample
from pyro_empatch.prediction import calibrate

from ..scenarios import classes, classifier, line, linear_model, plain_fit, python

STORE = pyro.get_param_store()
REFUSED = r"cannot restore.*pyro_empatch\.load"


def shops(shop, y=None):
    spread = pyro.sample("spread", dist.HalfNormal(2.0))
    with pyro.plate("shops", int(shop.max()) + 1):
        level = pyro.sample("level", dist.Normal(pyro.param("base", torch.tensor(0.0)), spread))
    with pyro.plate("rows", len(shop)):
        pyro.sample("sales", dist.Normal(level[shop], 1.0), obs=y)


def trained(model, data, elbo=Trace_ELBO, steps=20, **options):
    guide = EnsemblePatchGuide(model, **options)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), elbo())
    for _ in range(steps):
        svi.step(*data)
    return guide


def reload(path):
    STORE.save(path)
    pyro.clear_param_store()
    STORE.load(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["SVI", "JIT", "fit", "a fixed sigma"])
def test_a_new_guide_is_the_one_that_was_saved(how, tmp_path):
    data, options = line(), {"sigma": {"w": 0.3}} if how == "a fixed sigma" else {}
    if how == "fit":
        fit(linear_model, guide := EnsemblePatchGuide(linear_model), data)
    else:
        guide = trained(
            linear_model, data, JitTrace_ELBO if how == "JIT" else Trace_ELBO, **options
        )
    expected = predict(linear_model, guide, data[0])
    reload(tmp_path / "store")
    for fresh in [EnsemblePatchGuide(linear_model, **options) for _ in range(2)][
        : 2 - len(options)
    ]:
        restored = predict(linear_model, fresh, data[0])
        assert_close((restored.mean, restored.uncertainty), (expected.mean, expected.uncertainty))


@pytest.mark.filterwarnings("ignore")
def test_a_hierarchy_with_a_param_predicts_other_groups(tmp_path):
    shop, asked = torch.arange(5).repeat(8), torch.tensor([0, 7])
    expected = predict(shops, trained(shops, (shop, 3 + shop + torch.randn(40))), asked).mean
    reload(tmp_path / "store")
    assert_close(predict(shops, EnsemblePatchGuide(shops), asked).mean, expected)


def test_a_frames_columns_are_matched_at_the_first_call(tmp_path):
    x, y = line()
    frame = pd.DataFrame(x.numpy(), columns=["a", "b", "c"])
    fit(linear_model, guide := EnsemblePatchGuide(linear_model), (frame, y))
    expected = predict(linear_model, guide, frame).mean
    reload(tmp_path / "store")
    shuffled = frame[["c", "a", "b"]]
    assert_close(predict(linear_model, EnsemblePatchGuide(linear_model), shuffled).mean, expected)


@pytest.mark.slow
def test_it_crosses_to_a_new_process(tmp_path):
    data = line()
    EnsemblePatchGuide(linear_model)  # So that the two processes count their guides differently.
    mean = trained(linear_model, data).mean()["w"]
    STORE.save(tmp_path / "store")
    script = f"""
import pyro, torch
from pyro_empatch import EnsemblePatchGuide
from tests.scenarios import linear_model
pyro.get_param_store().load({str(tmp_path / "store")!r})
guide = EnsemblePatchGuide(linear_model)
draws = pyro.infer.Predictive(linear_model, guide=guide, num_samples=300, return_sites=["w"])
print(*draws(torch.ones(1, 3))["w"].mean(0).flatten().tolist())"""
    printed = [float(word) for word in python("-c", script).stdout.split()]
    assert printed == pytest.approx(mean.tolist(), abs=0.03)


def test_training_goes_on_as_if_unbroken(tmp_path):
    def steps(guide):
        pyro.set_rng_seed(1)
        svi = SVI(linear_model, guide, pyro.optim.SGD({"lr": 0.05}), Trace_ELBO())
        return [svi.step(x, y + 0.3) for _ in range(30)]

    x, y = line()
    guide = trained(linear_model, (x, y))
    saved, expected = copy.deepcopy(STORE.get_state()), steps(guide)
    STORE.set_state(copy.deepcopy(saved))
    assert steps(guide) == expected
    pyro.clear_param_store()
    STORE.set_state(saved)
    (fresh := EnsemblePatchGuide(linear_model)).median(x, y)
    assert steps(fresh) == expected


def test_a_fit_outlives_its_guide_and_only_a_reader_takes_it():
    x, y = line()
    for shift in (9, 0):
        mean = trained(linear_model, (x, y + shift * x[:, 0])).mean()["w"]
        gc.collect()
    assert len([name for name in STORE if name.endswith(".w")]) == 1
    draws = Predictive(linear_model, guide=EnsemblePatchGuide(linear_model), num_samples=200)(x)
    assert_close(draws["w"].mean(0).flatten(), mean, atol=0.03, rtol=0)


def test_a_guide_that_was_called_before_the_load_takes_it_and_a_trained_one_keeps_its_own():
    x, y = line()
    mean = (first := trained(linear_model, (x, y))).mean()["w"]
    saved = copy.deepcopy(STORE.get_state())
    del first
    pyro.clear_param_store()
    (called := EnsemblePatchGuide(linear_model))(x, -y)
    other = trained(linear_model, (x, -y))
    kept = other.mean()["w"]
    STORE.set_state(saved)
    assert_close(other.mean()["w"], kept)
    sample(linear_model, (x, y), ess=20, progress=False)  # Its own guide leaves the store alone.
    assert_close(called.mean()["w"], mean)


@pytest.mark.parametrize("fault", ["two guides", "no coordinates", "other latents", "other family"])
def test_what_is_ambiguous_or_partial_is_refused_every_time(fault):
    x, _ = data = line()
    guides = [trained(linear_model, data, steps=2) for _ in range(1 + (fault == "two guides"))]
    saved = copy.deepcopy(STORE.get_state())
    if fault == "no coordinates":
        saved["params"] = {k: t for k, t in saved["params"].items() if "whitening" not in k}
    del guides
    pyro.clear_param_store()
    STORE.set_state(saved)

    def larger(x, y=None):
        linear_model(x * pyro.sample("gain", dist.Normal(1.0, 0.1)), y)

    model = larger if fault == "other latents" else linear_model
    fresh = EnsemblePatchGuide(model, **{"sigma": 0.1} if fault == "other family" else {})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=REFUSED):
            Predictive(model, guide=fresh, num_samples=2)(x)


def test_a_networks_calibration_is_not_in_the_store():
    plain_fit(*(pair := classifier(nn.LayerNorm)), data := classes(), epochs=2)
    calibrate(*pair, data)
    STORE.set_state(copy.deepcopy(STORE.get_state()))
    with pytest.raises(RuntimeError, match="lacks the calibration"):
        predict(*pair, data[0])


def test_code_that_walks_the_store_finds_only_parameters():
    data, norms = line(), []
    guide = trained(linear_model, data, steps=2)
    for _, value in STORE.named_parameters():
        value.register_hook(lambda gradient: norms.append(gradient.norm()))
    assert all(value.is_floating_point() for value in STORE.values())
    Trace_ELBO().loss_and_grads(linear_model, guide, *data)
    assert len(norms) == len(list(guide.parameters()))
