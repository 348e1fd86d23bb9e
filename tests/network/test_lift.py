import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from scipy import stats
from torch import nn
from torch.overrides import TorchFunctionMode

from models import mlp
from pyro_empatch import EnsemblePatchGuide, lift, predict

from ..scenarios import assert_same, classes, classifier, fit, small_net, state_of

NORM, HEAD, FIRST = ("1.weight", "1.bias"), ("3.weight", "3.bias"), ("0.weight", "0.bias")


@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        ("patch", NORM + HEAD),
        ("norm", NORM),
        ("output", HEAD),
        ("all", FIRST + NORM + HEAD),
        ("0", FIRST),
        ("*.bias", ("0.bias", "1.bias", "3.bias")),
        (nn.Linear, FIRST + HEAD),
        (["norm", "0.bias"], ("0.bias", *NORM)),
        (lambda name: name.startswith("3"), HEAD),
        (lambda name, value: value.dim() == 2, ("0.weight", "3.weight")),
    ],
)
def test_selection(sites, expected):
    model = lift(small_net(), "categorical", num_data=9, sites=sites)
    assert poutine.trace(model).get_trace(torch.randn(2, 4)).stochastic_nodes[:-2] == list(expected)


def test_default_patch_without_normalisation():
    model = lift(mlp(3, 5, 1, input_gain=True), "normal", num_data=9)
    assert model.site_names == ("1.weight", "2.bias", "4.weight", "4.bias")


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.fc = nn.Linear(5, 3), nn.Linear(4, 5)

    def forward(self, x):
        return self.last(self.fc(x).relu()).view(x.shape[0], -1)


class TwoHeads(HeadFirst):
    def forward(self, x):
        return torch.cat([self.last(x), self.fc(x[:, :4])], 1)


class Untraceable(HeadFirst):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_the_output_layer_is_found_by_data_flow():
    model = lift(HeadFirst(), "categorical", num_data=9, sites="output")
    assert model.site_names == ("last.weight", "last.bias")


@pytest.mark.parametrize("net", [TwoHeads, Untraceable])
def test_an_ambiguous_output_layer_is_asked_for(net):
    with pytest.raises(ValueError, match=r"ambiguous.*output="):
        lift(net(), "categorical", num_data=9)
    model = lift(net(), "categorical", num_data=9, sites="output", output="last")
    assert model.site_names == ("last.weight", "last.bias")


def softplus(t):
    return t.exp().log1p() + 1e-4


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y", "log_prob"),
    [
        ("categorical", 3, [0, 2, 1], lambda f, y: f.softmax(1)[range(3), y].log()),
        ("bernoulli", 1, [0, 1, 1], lambda f, y: stats.bernoulli.logpmf(y, f[:, 0].sigmoid())),
        ("normal", 1, [[0.5], [1.0], [-2.0]], stats.norm.logpdf),
        ("normal", 2, [[0.5, 1], [1, 3], [-2, 0]], stats.norm.logpdf),
        (
            "heteroscedastic",
            2,
            [0.5, 1, -2],
            lambda f, y: stats.norm.logpdf(y, f[:, 0], softplus(f[:, 1])),
        ),
        (
            lambda f: dist.Poisson(f.exp()),
            1,
            [0, 4, 1],
            lambda f, y: stats.poisson.logpmf(y, f[:, 0].exp()),
        ),
        (
            lambda f: torch.distributions.Laplace(f[:, 0], 1),
            1,
            [0.0, 4, 1],
            lambda f, y: stats.laplace.logpdf(y, f[:, 0]),
        ),
    ],
)
def test_likelihoods_are_scaled_to_the_whole_data(likelihood, outputs, y, log_prob):
    net, x, y = nn.Linear(4, outputs), torch.randn(3, 4), torch.tensor(y)
    model = lift(net, likelihood, num_data=30)
    trace = poutine.trace(poutine.condition(model, dict(net.named_parameters()))).get_trace(x, y)
    trace.compute_log_prob()
    expected = 10 * log_prob(net(x).detach(), y).sum()
    assert trace.nodes["obs"]["log_prob_sum"].item() == pytest.approx(float(expected), rel=1e-5)


def test_the_network_stays_as_it_was_and_frozen_weights_stay_frozen():
    x, y = classes()
    net = small_net()
    net[0].bias.requires_grad_(False)
    net[1].requires_grad_(False)
    keys, bias = list(net.state_dict()), net[0].bias.clone()
    model = lift(net, "categorical", num_data=40)
    guide = EnsemblePatchGuide(model)
    SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).step(x, y)
    fit(model, guide, (x, y), epochs=2)
    assert type(net) is nn.Sequential and list(net.state_dict()) == keys
    assert torch.equal(net[0].bias, bias) and (guide.mean()["1.weight"] != 1).all()
    assert_same(pickle.loads(pickle.dumps(net))(x), net(x))


def test_only_training_changes_running_statistics():
    x, y = classes()
    model, guide = classifier()
    before = state_of(model, guide)
    model(x, y)
    SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).evaluate_loss(x, y)
    Predictive(model, guide=guide, num_samples=2)(x)
    assert_same(state_of(model, guide), before)
    Trace_ELBO().differentiable_loss(model, guide, x, y)
    torch.testing.assert_close(model.net[1].running_mean, 0.1 * model.net[0](x).mean(0))


def test_everything_follows_the_networks_type():
    x, y = classes()
    model, guide = classifier()
    model.net.double()
    assert Trace_ELBO().differentiable_loss(model, guide, x, y).dtype == torch.float64
    fit(model, guide, (x, y), epochs=1)
    assert {means.dtype for means in guide.components().values()} == {torch.float64}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "gaussian"}, "likelihood must be one of"),
        ({"num_data": 0}, "number of training rows"),
        ({"prior_scale": 0}, "positive"),
        ({"sites": "1.wieght"}, "Did you mean '1.weight'"),
        ({"sites": nn.Conv2d}, "matches nothing"),
        ({"sites": []}, "empty"),
        ({"output": "7"}, "not a module"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        lift(small_net(), **{"likelihood": "categorical", "num_data": 9, **options})


def test_a_reparametrised_output_layer_is_one_layer():
    net = small_net()
    nn.utils.parametrizations.weight_norm(net[3])
    names = lift(net, "categorical", num_data=9, sites="output").site_names
    assert names == tuple(f"3.{name}" for name, _ in net[3].named_parameters())


def test_a_vector_serves_as_one_feature_and_a_pair_is_no_input():
    x, net = torch.randn(5), nn.Linear(1, 1)
    guide = EnsemblePatchGuide.map(model := lift(net, "normal", num_data=5))
    torch.testing.assert_close(predict(model, guide, x).mean, net(x[:, None])[:, 0])
    with pytest.raises(TypeError, match="inputs alone"):
        predict(model, guide, (x, x))


def test_a_prior_of_ones_own_moves_with_the_model():
    model = lift(small_net(), "categorical", num_data=9, prior=dist.Laplace(0.0, 2.0)).to("meta")
    with pyro.validation_enabled(False):
        trace = poutine.trace(model).get_trace(None)
    assert [trace.nodes[site]["fn"].mean.is_meta for site in NORM + HEAD] == [True] * 4


def test_bytes_become_floats_without_passing_through_double_precision():
    class Types(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape == images.shape:
                dtypes.add(result.dtype)
            return result

    images, dtypes = torch.randint(256, (7, 1, 3, 3), dtype=torch.uint8), set()
    net = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 1))
    guide = EnsemblePatchGuide.map(model := lift(net, "normal", num_data=7))
    with Types():
        prediction = predict(model, guide, images)
    assert dtypes - {torch.uint8} == {torch.float32}
    torch.testing.assert_close(prediction.mean, net(images.float())[:, 0])


@pytest.mark.parametrize("takes_scalars", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_vector_as_long_as_a_layer_is_wide_is_read_as_the_network_reads_it(takes_scalars, dtype):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

        def forward(self, x):
            return self.layers(x[:, None] * torch.arange(4.0) if takes_scalars else x).squeeze(-1)

    model, x = lift(Network(), "normal", num_data=10), torch.arange(4.0)
    with torch.no_grad():
        expected = model.net(x if takes_scalars else x[None])
    predicted = predict(model, EnsemblePatchGuide.map(model), x.to(dtype)).mean
    torch.testing.assert_close(predicted, expected, atol=1e-4, rtol=0)
