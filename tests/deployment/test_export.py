import copy
from concurrent.futures import ThreadPoolExecutor

import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.overrides import TorchFunctionMode

from pyro_empatch import EnsemblePatchGuide, export, lift, predict
from pyro_empatch.guide import gather
from pyro_empatch.prediction import sample_network

from ..scenarios import (
    COUPLINGS,
    assert_same,
    classes,
    classifier,
    fit,
    line,
    linear_model,
    small_net,
    state_of,
)
from .networks import NETWORKS, TOGETHER, Around, Encoder, pair


def assert_matches(outputs, prediction):
    expected = prediction.mean, prediction.uncertainty, prediction.disagreement
    torch.testing.assert_close(tuple(outputs), expected, rtol=1e-4, atol=1e-5)


class Calls(TorchFunctionMode):
    """The number of rows in each call of a dense or convolution layer."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("linear", "conv1d", "conv2d"):
            self.rows.append(len(args[0]))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "options",
    [{}, {"gains": None}, {"gains": "both"}, {"gains": "both", "sites": "all"}],
    ids=str,
)
@pytest.mark.parametrize("name", NETWORKS)
def test_it_equals_predict(name, options):
    build, inputs = NETWORKS[name]
    model, guide = pair(build(), init_spread=0.6, **options)
    served = export(model, guide)
    for rows in (1, 4, 3, 16):
        x = inputs(rows)
        prediction = predict(model, guide, x)
        assert_matches(served(x), prediction)
    assert prediction.disagreement.max() > 1e-5


@pytest.mark.parametrize("name", TOGETHER)
def test_the_draws_share_one_pass(name):
    build, inputs = TOGETHER[name]
    model, guide = pair(build())
    served, x = export(model, guide), inputs(3)
    served(x)
    with Calls() as calls:
        served(x)
    layers = sum(isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d) for m in model.modules())
    assert 0 < len(calls.rows) <= layers + 4  # A convolution that is the head runs for each draw.


def test_a_shared_backbone_sees_each_row_once():
    model, guide = pair(Encoder(), sites="output")
    served, x = export(model, guide), torch.randn(3, 6, 4)
    assert_matches(served(x), predict(model, guide, x))
    with Calls() as calls:
        served(x)
    assert set(calls.rows) == {3}


def test_a_sequence_as_long_as_the_tiled_batch():
    model, guide = pair(Encoder())
    served = export(model, guide)
    served(torch.randn(2, 6, 4))
    assert_matches(served(x := torch.randn(2, 10, 4)), predict(model, guide, x))


@pytest.mark.parametrize("name", ["mlp", "resnet", "encoder", "checkpointed"])
def test_input_gradients_are_those_of_the_components_in_plain_torch(name, double):
    build, inputs = NETWORKS[name]
    model, guide = pair(build(), coupling="joint", gains="inputs", sigma=0)
    x = inputs(3).requires_grad_()
    members = [(sample_network(model, guide, component=k)(x) / 1.7).softmax(1) for k in range(5)]
    mean, outputs = torch.stack(members).mean(0), export(model, guide)(x)
    for ours, truth in [(outputs[0][:, 0], mean[:, 0]), (outputs[1], torch.special.entr(mean))]:
        gradients = (torch.autograd.grad(own.sum(), x, retain_graph=True) for own in (ours, truth))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        *((name, 1) for name in ("bernoulli", "normal", "student_t", "poisson")),
        *((name, 2) for name in ("bernoulli", "normal", "heteroscedastic", "negative_binomial")),
        (lambda output: dist.Laplace(output, 0.5), 2),
        (nn.MSELoss(), 2),
    ],
)
@pytest.mark.slow
def test_each_likelihood_eagerly_and_traced(likelihood, outputs):
    model, guide = pair(small_net(nn.LayerNorm, outputs=outputs), likelihood)
    x, served = torch.randn(4, 4), export(model, guide)
    assert_matches(served(x), predict(model, guide, x))
    assert_matches(torch.export.export(served, (x,)).module()(x), predict(model, guide, x))


def _ensemble():
    fits = [pair(small_net()), pair(Around(lambda f, h: f(h)), num_components=2)]
    return fits[0][0], gather([guide for _, guide in fits], weights=[0.3, 0.7])


def _own_statistics():
    model, guide = pair(small_net(), coupling="joint", per_example=False)
    fit(model, guide, classes(100), epochs=1)
    return model, guide


def _with(make):
    model = lift(small_net(), "categorical", num_data=100, sites="all")
    return model, make(model)


FITS = {
    **{c: lambda c=c: pair(small_net(), coupling=c) for c in COUPLINGS},
    "all weights": lambda: pair(Around(lambda f, h: f(h)), sites="all"),
    "unequal": lambda: pair(small_net(), num_components=2, weights=[0.2, 0.8], coupling="joint"),
    "noisy": lambda: pair(small_net(), sigma=0.1),
    "one point": lambda: pair(small_net(), num_components=1, gains="both"),
    "dropout": lambda: _with(EnsemblePatchGuide.dropout),
    "AutoNormal": lambda: _with(AutoNormal),
    "ensemble": _ensemble,
    "own statistics": _own_statistics,
}


@pytest.mark.parametrize("name", FITS)
def test_each_kind_of_fit(name):
    (model, guide), x = FITS[name](), torch.randn(4, 4)
    assert_matches(export(model, guide)(x), predict(model, guide, x))
    options = {"num_samples": 7, "seed": 3}
    assert_matches(export(model, guide, **options)(x), predict(model, guide, x, **options))


def test_one_of_several_heads():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.kind, self.size = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 1)

        def forward(self, x):
            return {"kind": self.kind(h := self.body(x).tanh()), "size": self.size(h)}

    (model, guide), x = pair(Two(), {"kind": "categorical", "size": "normal"}), torch.randn(4, 4)
    assert_matches(export(model, guide, site="size")(x), predict(model, guide, x, site="size"))
    with pytest.raises(ValueError, match="no site 'shape'"):
        export(model, guide, site="shape")


def test_inputs_by_position_or_name():
    build, inputs = NETWORKS["bert"]
    served, x = export(*pair(build())), inputs(3)
    ids, mask = x.values()
    for outputs in (served(**x), served(ids, mask), served(ids, attention_mask=mask)):
        torch.testing.assert_close(outputs, served(x))


@pytest.mark.parametrize("name", ["mlp with norms", "resnet", "transposed weight"])
def test_it_is_a_copy_that_converts_and_serves_threads(name):
    build, inputs = NETWORKS[name]
    model, guide = pair(build())
    before, served, x = state_of(model, guide), export(model, guide), inputs(3)
    assert_same(state_of(model, guide), before)
    assert model.net.training
    expected = served(x)
    for parameter in (*model.parameters(), *guide.parameters()):
        parameter.data.zero_()
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(served.train(), [x] * 20):
            assert_same(outputs, expected)
    wide = copy.deepcopy(served).double()(x.double())
    torch.testing.assert_close(
        wide, tuple(output.double() for output in expected), rtol=0, atol=1e-5
    )


def test_what_cannot_be_exported_is_named():
    guide = EnsemblePatchGuide(linear_model)
    guide(*line())
    with pytest.raises(TypeError, match="made by lift"):
        export(linear_model, guide)
    net = Around(lambda f, h: f(h))
    model, guide = pair(net)
    net.middle = lambda _, h: net.hidden(h)
    with pytest.raises(TypeError, match="closure"):
        export(model, guide)


def test_a_module_that_has_been_called_follows_a_move_and_other_batch_sizes():
    (x, _), pair = classes(), classifier()
    served = export(*pair)
    for rows in (5, 5, 1, 1, 25, 40):
        torch.testing.assert_close(served(x[:rows])[0], predict(*pair, x[:rows]).mean)
    for module in (served, pair[0], pair[1]):
        module.double()
    torch.testing.assert_close(served(x.double())[0], predict(*pair, x).mean, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_chain_runs_its_first_layer_once_on_the_rows_alone(rows):
    served, x, sizes = export(*classifier()), classes(rows)[0], []

    class Linears(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            sizes.extend([len(args[0])] if function is nn.functional.linear else [])
            return function(*args, **kwargs or {})

    served(x)
    with Linears():
        served(x)
    assert sizes == [rows, 5 * rows]
