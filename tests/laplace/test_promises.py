"""False alarms, coverage and rates after each route, on inputs as users have them."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import transformers
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from pyro_empatch import EnsemblePatchGuide, export, lift, predict
from pyro_empatch._core.batches import open_batches
from pyro_empatch.deployment import one_pass
from pyro_empatch.laplace.ggn import LowRankGGN
from pyro_empatch.laplace.jacobians import JacobianFactors
from pyro_empatch.network import Weighted, plain_network
from pyro_empatch.prediction import calibrate

from ..scenarios import fit, retrofit, trained


def mlp(inputs, outputs=1, width=16, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, width), activation(), nn.Linear(width, outputs))


def rows(count, columns, likelihood="normal"):
    x = torch.randn(count, columns)
    y = x[:, 0].sin() + 0.3 * x[:, 1] + 0.2 * torch.randn(count)
    return x, y if likelihood == "normal" else (y > 0).long()


def fitted(net, likelihood, data, count=None, epochs=30, **options):
    model = lift(net, likelihood, num_data=count or len(data[0]))
    fit(model, guide := EnsemblePatchGuide(model), data, epochs=epochs, **options)
    return model, guide


def alarms(pair, x):
    return float((predict(*pair, x).unfamiliarity > 0.95).double().mean())


@pytest.mark.parametrize("likelihood", ["normal", "categorical"])
@pytest.mark.parametrize("route", ["fit", "retrofit"])
def test_false_alarms_are_as_promised_where_the_network_has_learned_every_row(route, likelihood):
    data, net = rows(400, 25, likelihood), mlp(25, 1 if likelihood == "normal" else 2, 32, nn.ReLU)
    if route == "fit":
        pair = fitted(net, likelihood, data, holdout=None)
    else:
        pair = retrofit(trained(net, *data, 300, likelihood), likelihood, data)
    assert 0.025 < alarms(pair, rows(3000, 25)[0]) < 0.085


def test_the_left_out_variance_is_that_of_a_fit_without_the_row():
    x, ones, ggn = torch.randn(12, 20).double(), torch.ones(12).double(), LowRankGGN([1.0], 20)
    jacobians = [JacobianFactors(x[:, None], ones.view(1, 12, 1, 1))]
    ggn.add_batch("backward", jacobians, dist.Normal(0 * ones, 0.1), ones)
    others = (100 * (x.T @ x - row.outer(row)) + 2 * torch.eye(20) for row in x)
    exact = [row @ torch.linalg.solve(matrix, row) for row, matrix in zip(x, others, strict=True)]
    found = ggn.left_out_variance(2.0, jacobians, ones, 100 * ones)
    assert_close(found, torch.stack(exact), rtol=1e-4, atol=0)


class Stream(IterableDataset):
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return zip(*(part.split(100) for part in self.parts), strict=True)


def test_reference_rows_come_from_all_of_a_sorted_stream():
    x, y = rows(5000, 2)
    x, y = (part[x[:, 0].argsort()] for part in (x, y))
    stream = DataLoader(Stream(x, y), batch_size=None)
    some = list(open_batches(stream, tuple, None).some(300))
    assert sum(batch.size for batch in some) == 300 and len(some) < 6
    assert 0.025 < alarms(fitted(mlp(2), "normal", stream, 5000, epochs=2), x) < 0.085


def test_reference_rows_count_by_their_weights():
    (x, y), weights = rows(1600, 2), (torch.arange(1600) % 2).float()
    x = x * (4 - 3 * weights[:, None])
    for held in (None, (x[800:], Weighted(y[800:], weights[800:]))):
        pair = retrofit(mlp(2), "normal", (x[:800], Weighted(y[:800], weights[:800])), held)
        assert 0.025 < alarms(pair, rows(3000, 2)[0]) < 0.085


def test_a_score_that_many_rows_share_does_not_depend_on_the_batch():
    x = torch.randint(2, (800, 2)).float()
    data = x, x.sum(1) + 0.1 * torch.randn(800)
    pair = retrofit(mlp(2), "normal", data, data)
    together, alone = (predict(*pair, x[:20], batch_size=n).unfamiliarity for n in (20, 1))
    assert_close(together, alone, atol=2e-3, rtol=0)


@pytest.mark.parametrize("fitted_with_mask", [True, False])
def test_a_missing_mask_is_one_of_ones_and_a_causal_model_is_read_to_its_end(fitted_with_mask):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=40, pad_token_id=0, **sizes)
    net = transformers.GPT2ForSequenceClassification(config).eval()

    def inputs(ids, masked):
        ids[:, 0] = 1
        return {"input_ids": ids} | ({"attention_mask": torch.ones_like(ids)} if masked else {})

    pair = retrofit(net, "categorical", inputs(torch.randint(2, 5, (200, 8)), fitted_with_mask))
    new = torch.randint(2, 5, (40, 8))
    assert_close(
        *(predict(*pair, inputs(new, m)).unfamiliarity for m in (True, False)), atol=1e-3, rtol=0
    )
    assert alarms(pair, inputs(new + 20, False)) > 0.8


@pytest.mark.parametrize("convolves", [False, True])
@pytest.mark.parametrize("held", [False, True])
def test_inputs_on_another_scale_are_flagged(convolves, held):
    x = torch.rand(900, 3, 4, 4) * (0.5 + torch.rand(900, 1, 1, 1) / 2)
    y = (x[:, 0].mean((1, 2)) > x[:, 1].mean((1, 2))).long()
    first = [nn.Conv2d(3, 3, 1), nn.Flatten()] if convolves else [nn.Flatten()]
    net = trained(nn.Sequential(*first, *mlp(48, 2, 16, nn.ReLU)), x[:300], y[:300], 100)
    pair = retrofit(
        net, "categorical", (x[:300], y[:300]), (x[300:600], y[300:600]) if held else None
    )
    new = x[600:]
    assert alarms(pair, new) < 0.1
    assert min(alarms(pair, z) for z in (255 * new, new / 255, (new - 0.45) / 0.225)) > 0.99


@pytest.mark.parametrize("route", ["fit", "folds", "calibrate", "retrofit"])
def test_each_output_is_calibrated_by_itself(route):
    # Trial runs have fewer rows than the last, so they overstate an error that rows can reduce.
    x, noise = torch.randn(4000, 20), 0.6 if route == "folds" else 0.05
    y = torch.stack([x[:, 0] + torch.randn(4000), 3 * x[:, 1] + noise * torch.randn(4000)], 1)
    count, held, net = (
        400 if route == "folds" else 700,
        (x[700:1200], y[700:1200]),
        mlp(20, 2, 64, nn.ReLU),
    )
    holdout = {"fit": {"holdout": held}, "folds": {}}.get(route, {"holdout": None})
    pair = fitted(net, "normal", (x[:count], y[:count]), epochs=60, **holdout)
    if route == "calibrate":
        calibrate(*pair, held)
    elif route == "retrofit":
        pair = retrofit(net, "normal", (x[:count], y[:count]), held)
    lower, upper = predict(*pair, x[1200:]).interval(0.9)
    covered = ((lower <= y[1200:]) & (y[1200:] <= upper)).double().mean(0)
    assert covered.tolist() == pytest.approx([0.9, 0.9], abs=0.05)


@pytest.mark.parametrize("route", ["fit", "one_pass", "retrofit", "retrofit alone"])
def test_every_route_keeps_a_rare_class_rate(route):
    x = torch.randn(5000, 20)
    y = torch.bernoulli(torch.sigmoid(x[:, 0] - 3.5)).long()
    data, held, net = (x[:1500], y[:1500]), (x[1500:3000], y[1500:3000]), mlp(20, 2, 32, nn.ReLU)
    if route.startswith("retrofit"):
        pair = retrofit(
            trained(net, *data, 25), "categorical", data, held if route == "retrofit" else None
        )
    else:
        pair = fitted(net, "categorical", data, epochs=15)
        pair = one_pass(*pair, held) if route == "one_pass" else pair
    rate = float(predict(*pair, x[3000:]).mean[:, 1].mean())
    assert rate == pytest.approx(float(y.double().mean()), rel=0.3)


@pytest.mark.parametrize("likelihood", ["normal", "categorical"])
def test_autocast_rounds_the_network_and_not_its_covariance(likelihood):
    data, net = rows(300, 4, likelihood), mlp(4, 1 if likelihood == "normal" else 3, 32)
    pair, new = retrofit(trained(net, *data, 50, likelihood), likelihood, data), torch.randn(100, 4)
    exact = predict(*pair, new)
    with torch.autocast("cpu", torch.bfloat16):
        mixed, served = predict(*pair, new), export(*pair)(new)
    for mean, uncertainty in ((mixed.mean, mixed.uncertainty), served[:2]):
        assert_close(mean, exact.mean, atol=0.03, rtol=0)
        assert_close(uncertainty, exact.uncertainty, atol=0.03, rtol=0.05)


def test_a_layers_input_may_be_overwritten_later():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.inner, self.last = nn.Linear(2, 8), nn.Linear(8, 8), nn.Linear(8, 1)

        def forward(self, x):
            change = self.inner(hidden := self.first(x)).tanh()
            return self.last(hidden.add_(change) if self.in_place else hidden + change)

    net, data, variances = Residual(), rows(100, 2), []
    for net.in_place in (False, True):
        variances.append(predict(*retrofit(net, "normal", data), 3 * data[0]).disagreement)
    assert_close(*variances, rtol=1e-3, atol=0)


def test_inputs_without_targets_give_the_covariance_that_labelled_ones_do():
    (x, y), held = rows(300, 3, "categorical"), rows(300, 3, "categorical")
    net, new = trained(mlp(3, 2), x, y, 50), torch.randn(50, 3)
    expected = predict(*retrofit(net, "categorical", (x, y), held), new)
    for data in (x, (x, None), x.numpy(), DataLoader(x, 64)):
        assert_close(
            predict(*retrofit(net, "categorical", data, held), new).mean,
            expected.mean,
            atol=1e-3,
            rtol=0,
        )
    model, guide = retrofit(net, "categorical", x, held[0])
    assert "no temperature or noise is calibrated" in str(guide.summary())
    assert model.likelihood.temperature == 1
    assert 0.02 < alarms((model, guide), torch.randn(2000, 3)) < 0.09


def test_a_regression_without_targets_says_that_its_noise_is_unknown():
    with pytest.warns(UserWarning, match="noise cannot be calibrated"):
        pair = retrofit(net := mlp(3), "normal", x := torch.randn(100, 3))
    assert_close(predict(*pair, x).mean, net(x)[:, 0].detach())


def test_a_retrofits_state_is_refused_by_another_guide_and_taken_by_its_own():
    _, guide = retrofit(mlp(3), "normal", rows(100, 3))
    guide.load_state_dict(guide.state_dict())
    with pytest.raises(ValueError, match=r"retrofit.*save and load"):
        EnsemblePatchGuide.map(lift(mlp(3), "normal", num_data=100)).load_state_dict(
            guide.state_dict()
        )


def test_a_pyro_module_network_goes_through_retrofit_and_export():
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.net = PyroModule[nn.Sequential](
                PyroModule[nn.Linear](2, 8), nn.Tanh(), PyroModule[nn.Linear](8, 1)
            )
            for layer in self.net[0], self.net[2]:
                layer.weight = PyroSample(
                    dist.Normal(0.0, 1.0).expand(layer.weight.shape).to_event(2)
                )

        def forward(self, x, y=None):
            mean = self.net(x)[:, 0]
            with pyro.plate("rows", len(x)):
                pyro.sample("obs", dist.Normal(mean, 0.2), obs=y)

    model, (x, y) = Model(), rows(100, 2)
    (guide := AutoNormal(model, init_loc_fn=pyro.infer.autoguide.init_to_sample))(x, y)
    pair = retrofit(plain_network(model.net, guide.median()), "normal", (x, y))
    expected = (
        pyro.poutine.trace(pyro.condition(model, guide.median()))
        .get_trace(x)
        .nodes["obs"]["fn"]
        .mean
    )
    served = export(*pair, unfamiliarity=True)(x)
    assert_close(served[0], expected.detach())
    assert_close(served[3], predict(*pair, x).unfamiliarity)
    with pytest.raises(ValueError, match=r"no value for the site 'net\.0\.weight'"):
        plain_network(model.net, {})


def test_images_that_were_not_standardised_are_flagged_among_ones_of_any_brightness():
    def images(count):
        return 0.5 * torch.randn(count, 1, 1, 1) + torch.randn(count, 1, 6, 6)

    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    pair = retrofit(net, "categorical", images(300), images(300))
    assert (predict(*pair, 0.225 * images(100) + 0.45).unfamiliarity > 0.95).all()


def test_another_normalisation_is_flagged_where_each_summary_stays_in_its_range():
    def images(count):  # One in a thousand is fainter than the strange ones.
        x = 0.5 * torch.randn(count, 1, 1, 1) + torch.randn(count, 1, 6, 6)
        x[::1000] *= 0.15
        return x

    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    pair = retrofit(net, "categorical", images(500), images(1000))
    usual, other = (predict(*pair, x).unfamiliarity for x in (images(2000), 0.2 * images(200)))
    assert 0.03 < (usual > 0.95).float().mean() < 0.08
    assert (other > 0.95).float().mean() > 0.9
