"""``retrofit``, against Bayesian linear regression and Jacobians from plain torch."""

import copy
import math

import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from scipy import stats
from torch import nn
from torch.func import functional_call, jacrev
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pyro_empatch as ep
from pyro_empatch import EnsemblePatchGuide, evaluate, predict
from pyro_empatch.deployment import one_pass
from pyro_empatch.diagnostics import diagnose
from pyro_empatch.network import Weighted
from pyro_empatch.prediction import calibrate, sample_network, sample_outputs

from ..scenarios import assert_same, classes, fit, line, retrofit, small_net, trained, two_clusters


class Tokens(nn.Module):
    def __init__(self, outputs=1, batch_first=True):
        super().__init__()
        self.embed, self.head, self.batch_first = (
            nn.Linear(3, 4),
            nn.Linear(4, outputs),
            batch_first,
        )
        self.block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=batch_first)

    def forward(self, x):
        x = self.embed(x)
        return self.head(
            self.block(x).mean(1) if self.batch_first else self.block(x.transpose(0, 1))[0]
        )


class Twice(nn.Module):
    def __init__(self, mixes=False):
        super().__init__()
        self.layer, self.head, self.mixes = nn.Linear(3, 3), nn.Linear(3, 2), mixes

    def forward(self, x):
        x = self.layer(self.layer(x).tanh())
        return self.head(x - x.mean(0) if self.mixes else x)


def convolutions():
    first = nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 0)), nn.BatchNorm2d(3), nn.ReLU(True)
    second = nn.Flatten(2), nn.Conv1d(3, 2, 3, padding="same", dilation=2), nn.GroupNorm(1, 2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(12, 2))


NETWORKS = {
    "dense": (lambda: small_net(nn.LayerNorm, 3, 2), (3,)),
    "convolutions": (convolutions, (2, 4, 4)),
    "attention": (Tokens, (5, 3)),
    "a layer used twice": (Twice, (3,)),
}


def jacobian(model, x):
    """[rows, outputs, weights] of the sites, with the weights' prior deviations."""
    net = copy.deepcopy(model.net).eval()
    weights = {name: net.get_parameter(name) for name in model.site_names}
    blocks = jacrev(lambda values: functional_call(net, values, (x,)), chunk_size=1)(weights)
    nodes = poutine.trace(model).get_trace(None).nodes
    priors = torch.cat([nodes[name]["fn"].stddev.flatten() for name in weights])
    return torch.cat([blocks[name].flatten(2) for name in weights], 2).detach(), priors


def draws_of(model, guide, count):
    values = Predictive(guide, num_samples=count, return_sites=model.site_names)(None)
    return torch.cat([values[name].reshape(count, -1) for name in model.site_names], 1)


@pytest.mark.parametrize("scale", ["low_rank", "kronecker"])
def test_a_linear_model_gets_the_closed_form(scale, double):
    (x, y), net, new = line(400), nn.Linear(3, 1), 30 * torch.randn(5, 3)
    features, ones = functional.pad(x, (0, 1), value=1), functional.pad(new, (0, 1), value=1)
    best = torch.linalg.lstsq(features, y[:, None]).solution[:, 0]
    net.load_state_dict({"weight": best[None, :3], "bias": best[3:]})
    model, guide = retrofit(net, "normal", (x, y), scale=scale)
    noise = (features @ best - y).square().sum() / 396
    prior = net.weight.square().mean()  # The evidence's, where the data decide every weight.
    covariance = torch.linalg.inv(features.T @ features / noise + torch.eye(4) / prior).detach()
    prediction, margin = predict(model, guide, new), {"rtol": 0.06, "atol": 0}
    assert_close(prediction.mean, ones @ best)
    assert_close(prediction.noise, noise.expand(5), **margin)
    assert_close(prediction.disagreement, (ones @ covariance * ones).sum(1), **margin)
    assert_close(guide.variance()["weight"][0], covariance.diag()[:3], **margin)
    truth = stats.norm(prediction.mean, prediction.uncertainty.sqrt())
    assert_close(prediction.log_prob(ones[:, 0]), torch.tensor(truth.logpdf(ones[:, 0])))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_low_rank_scale_inverts_the_gauss_newton_matrix(name, double):
    build, shape = NETWORKS[name]
    net, x, new = build().eval(), torch.randn(30, *shape), 2 * torch.randn(6, *shape)
    for parameter in net.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    y = net(x).detach() + 0.1 * torch.randn_like(net(x))
    model, guide = retrofit(net, "normal", DataLoader(TensorDataset(x, y), 7))
    assert "low-rank" in guide.summary() and len(model.site_names) > 2
    (seen, priors), prediction = jacobian(model, x), predict(model, guide, new)
    seen = (seen / prediction.noise[0].sqrt().view(-1, 1)).flatten(0, 1)
    covariance, slopes = (
        torch.linalg.inv(seen.T @ seen + priors.pow(-2).diag()),
        jacobian(model, new)[0],
    )
    expected = (slopes @ covariance * slopes).sum(2).squeeze(1)
    assert_close(prediction.disagreement, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("scale", ["low_rank", "kronecker"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_guides_draws_through_the_model_have_the_predicted_spread(name, scale, double):
    build, shape = NETWORKS[name]
    net, x = build().eval(), torch.randn(30, *shape)
    model, guide = retrofit(
        net, "normal", (x, net(x).detach() + torch.randn_like(net(x))), scale=scale
    )
    weights = torch.cat([net.get_parameter(k).detach().flatten() for k in model.site_names])
    moves, slopes = draws_of(model, guide, 400) - weights, jacobian(model, 2 * x[:4])[0]
    expected = predict(model, guide, 2 * x[:4]).disagreement
    assert_close((slopes @ moves.T).square().mean(2).squeeze(1), expected, rtol=0.3, atol=0)
    variances = torch.cat([guide.variance()[k].flatten() for k in model.site_names])
    assert_close(moves.square().mean(0), variances, rtol=0.35, atol=0)

    drawn = poutine.trace(guide).get_trace(None)
    move = torch.cat([drawn.nodes[k]["value"].flatten() for k in model.site_names]) - weights
    mean = poutine.trace(poutine.replay(model, drawn)).get_trace(2 * x[:4]).nodes["obs"]["fn"].mean
    assert_close(mean, (net(2 * x[:4]) + slopes @ move).squeeze(1))


@pytest.mark.parametrize("scale", ["low_rank", "kronecker"])
def test_the_guides_density_is_the_gaussians(scale, double):
    x, y = line()
    model, guide = retrofit(nn.Linear(3, 1), "normal", (x, y), scale=scale)
    seen, priors = jacobian(model, x)
    precision = (
        seen[:, 0].T @ seen[:, 0] / predict(model, guide, x).noise[0] + priors.pow(-2).diag()
    )
    drawn = poutine.trace(guide).get_trace(None)
    move = torch.cat(
        [(drawn.nodes[k]["value"] - guide.mean()[k]).flatten() for k in model.site_names]
    )
    truth = dist.MultivariateNormal(torch.zeros(4), precision_matrix=precision)
    assert_close(drawn.log_prob_sum(), truth.log_prob(move), atol=0.02, rtol=0)


@pytest.mark.parametrize("sites", ["all", "output"])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_classifiers_few_draws_agree_with_many_of_the_weights(likelihood, sites):
    x, y = classes(80)
    y = y if likelihood == "categorical" else (x[:, :3] > 0).float()
    net = trained(small_net(nn.LayerNorm), x, y, 60, likelihood)
    pair, new = retrofit(net, likelihood, (x, y), sites=sites), 2 * torch.randn(30, 4)
    outputs = sample_outputs(*pair, new, num_samples=400)
    probabilities = outputs.softmax(2) if likelihood == "categorical" else outputs.sigmoid()
    prediction = predict(*pair, new, keep_draws=True)
    assert_close(prediction.mean, probabilities.mean(0), atol=0.07, rtol=0)
    ends = probabilities.quantile(torch.tensor([0.2, 0.8]), 0)
    width = torch.sub(*prediction.interval(0.6)[::-1]).mean()
    assert float(width) == pytest.approx(float(ends.diff(dim=0).mean()), rel=0.25) and width > 1e-3


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU])
def test_the_band_holds_the_data_and_widens_away_from_them(activation):
    (x, y), (new, wanted) = two_clusters(100), two_clusters(1000)
    hidden = nn.Linear(1, 24), activation(), nn.Linear(24, 24), activation()
    net = trained(nn.Sequential(*hidden, nn.Linear(24, 1)), x, y, 400, "normal")
    before = copy.deepcopy(net.train().state_dict())
    pair = retrofit(net, "normal", (x, y))
    assert_same(net.state_dict(), before)
    assert net.training and all(p.requires_grad for p in net.parameters())
    lower, upper = predict(*pair, new).interval(0.9)
    assert 0.83 < ((lower < wanted) & (wanted < upper)).float().mean() < 0.96
    far = torch.sub(*predict(*pair, torch.tensor([[0.0], [-4], [4]])).interval(0.9)[::-1])
    assert (far / (upper - lower).mean() > torch.tensor([2, 4, 4])).all()


def test_the_result_follows_the_targets_units(double):
    x, y = two_clusters(60)
    net = trained(small_net(nn.Identity, 1, 1), x, y, 100, "normal")
    large = copy.deepcopy(net)
    large[-1].load_state_dict({"weight": 1e4 * net[-1].weight, "bias": 1e4 * net[-1].bias + 1e6})
    small = predict(*retrofit(net, "normal", (x, y)), 3 * x).uncertainty
    scaled = predict(*retrofit(large, "normal", (x, 1e4 * y + 1e6)), 3 * x).uncertainty
    assert_close(scaled, 1e8 * small, rtol=0.02, atol=0)


def test_held_out_rows_do_as_well_as_a_temperature():
    x = torch.randn(2500, 4)
    y = (x[:, :3] + 0.7 * torch.randn(2500, 3)).argmax(1)
    net = trained(
        nn.Sequential(nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, 3)), x[:100], y[:100], 300
    )
    pair = retrofit(net, "categorical", (x[:100], y[:100]), (x[100:500], y[100:500]))
    logits = net(x[500:]).detach()
    nlls = [
        float(functional.cross_entropy(logits / t, y[500:])) for t in torch.logspace(0, 1.5, 30)
    ]
    assert evaluate(*pair, (x[500:], y[500:]))["nll"] < min(nlls) + 0.02 < nlls[0] - 0.3


@pytest.mark.parametrize(
    "likelihood", ["student_t", "heteroscedastic", "poisson", "negative_binomial", "gamma"]
)
def test_other_regressions_keep_their_mean_and_widen(likelihood):
    x, net = torch.rand(200, 2), small_net(nn.Identity, 2, 1 + (likelihood == "heteroscedastic"))
    net[2] = nn.Identity()
    mean = net(x)[:, 0].detach()
    logged = likelihood not in ("student_t", "heteroscedastic")
    y = torch.poisson(mean.exp()) + (likelihood == "gamma") if logged else mean + torch.randn(200)
    given = (
        (lambda out: dist.Gamma(2.0, 2 / out[:, 0].exp())) if likelihood == "gamma" else likelihood
    )
    pair, new = retrofit(net, given, (x, y)), torch.tensor([[0.5, 0.5], [9, -9]])
    prediction, mean = predict(*pair, new), net(new)[:, 0].detach()
    assert_close(prediction.mean, mean.exp() if logged else mean)
    share = prediction.disagreement / prediction.noise
    assert share[0] < 0.05 and share[1] > 10 * share[0]
    assert math.isfinite(evaluate(*pair, (x, y))["nll"])
    assert_close(ep.export(*pair)(new)[1], prediction.uncertainty)


def test_a_network_that_fits_some_outputs_exactly_gets_finite_bands():
    net, x = small_net(nn.Identity, 4, 3), torch.randn(40, 4)
    y = net(x).detach() + torch.tensor([0, 0, 0.1]) * torch.randn(40, 3)
    y[:, 0] = torch.nan
    uncertainty = predict(*retrofit(net, "normal", (x, y)), 3 * x).uncertainty
    assert uncertainty.isfinite().all() and (uncertainty > 0).all()


def test_weights_and_gaps_count_as_repeated_and_absent_rows(double):
    (x, y), net = line(60), small_net(nn.Identity, 3, 1)
    counts = torch.arange(60) % 3
    repeated = x.repeat_interleave(counts, 0), y.repeat_interleave(counts)
    weighted = x, Weighted(y.where(counts > 0, torch.nan), counts.clamp_min(1).double())
    actual, expected = (predict(*retrofit(net, "normal", d), 3 * x) for d in (weighted, repeated))
    assert_close(actual.uncertainty, expected.uncertainty, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    "net", [Twice(mixes=True), Tokens(2, batch_first=False)], ids=["set", "time"]
)
def test_layers_that_mix_rows_or_lack_them_first_are_left_out(net):
    x = torch.randn(20, 3) if isinstance(net, Twice) else torch.randn(20, 3, 3)
    names = retrofit(net, "normal", (x, torch.randn(20, 2)))[0].site_names
    assert "head.weight" in names and not any(n.startswith(("layer", "block")) for n in names)


def test_the_structure_follows_the_size():
    def chosen(net, likelihood, x):
        y = torch.randn(len(x)) if likelihood == "normal" else torch.zeros(len(x), dtype=torch.long)
        return retrofit(net, likelihood, (x, y))[1].summary()

    def images(outputs):
        layers = nn.Conv2d(8, 64, 5), nn.BatchNorm2d(64), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(64, outputs))

    x, pictures = torch.randn(8, 4), torch.randn(4, 8, 32, 32)
    assert "the output layer, 140 weights, with a Kron" in chosen(
        small_net(outputs=20), "categorical", x
    )
    assert "3 layers, 63 weights, with a low-rank" in chosen(small_net(), "categorical", x)
    assert "the patch (2 layers), 193 weights" in chosen(images(1), "normal", pictures)
    assert "the output layer" in chosen(images(2), "categorical", pictures)


@pytest.mark.parametrize("likelihood", ["categorical", "normal"])
def test_an_output_for_each_pixel_is_the_same_as_a_row_for_each(likelihood, double):
    conv, dense, x = nn.Conv2d(3, 2, 1), nn.Linear(3, 2), torch.randn(6, 3, 4, 5)
    dense.load_state_dict({"weight": conv.weight.flatten(1), "bias": conv.bias})
    y = torch.randn(6, 2, 4, 5) if likelihood == "normal" else torch.randint(2, (6, 4, 5))

    def rows(t):
        return t.movedim(1, -1).flatten(0, 2) if t.dim() == 4 else t.flatten()

    actual = predict(*retrofit(conv, likelihood, (x, y)), 3 * x)
    expected = predict(*retrofit(dense, likelihood, (rows(x), rows(y))), 3 * rows(x))
    assert_close(rows(actual.disagreement), expected.disagreement, rtol=0.5, atol=0.003)
    assert_close(rows(actual.mean), expected.mean, atol=0.02, rtol=0)


def test_a_stream_of_unknown_length_is_read_once_and_never_held():
    (x, y), net, read = classes(400), small_net(outputs=20).eval(), []

    class Rows(IterableDataset):
        def __iter__(self):
            for row in zip(x, y, strict=True):
                read.append(1)
                yield row

    streamed = retrofit(net, "categorical", DataLoader(Rows(), 20), (x[:50], y[:50]))
    assert len(read) == 420 and streamed[0].num_data == 400
    whole = retrofit(net, "categorical", (x, y), (x[:50], y[:50]))
    assert_close(predict(*streamed, x).mean, predict(*whole, x).mean, atol=0.01, rtol=0)


def test_predict_runs_the_backbone_once():
    (x, y), net, calls = classes(), small_net(outputs=20), []
    pair = retrofit(net, "categorical", (x, y), (x, y))
    net[0].register_forward_hook(lambda *_: calls.append(1))
    assert predict(*pair, x).unfamiliarity.shape == (40,) and len(calls) == 1


@pytest.mark.parametrize("likelihood", ["categorical", "normal"])
def test_a_file_opens_in_any_pair_of_that_network(likelihood, tmp_path):
    x, y = classes() if likelihood == "categorical" else (torch.randn(40, 4), torch.randn(40, 3))
    pair = retrofit(small_net(), likelihood, (x[:20], y[:20]), (x[20:], y[20:]))
    ep.save(tmp_path / "fit", *pair)
    model, expected = ep.lift(small_net(), likelihood, num_data=20), predict(*pair, x)
    for fresh in (
        (model, EnsemblePatchGuide(model)),
        retrofit(small_net(), likelihood, (x[:4], y[:4]), sites="output"),
    ):
        ep.load(tmp_path / "fit", *fresh)
        for prediction in (predict(*fresh, x), predict(*copy.deepcopy(fresh), x)):
            assert_same(prediction.uncertainty, expected.uncertainty)
            assert_same(prediction.unfamiliarity, expected.unfamiliarity)
        assert fresh[1].summary() == pair[1].summary()
    other = ep.lift(small_net(features=5), likelihood, num_data=20)
    with pytest.raises(ValueError, match="does not match"):
        ep.load(tmp_path / "fit", other, EnsemblePatchGuide(other))
    assert other.posthoc is None


def test_calibrate_and_one_pass_keep_the_bands_shape():
    (x, y), (new, wanted) = two_clusters(60), two_clusters(200)
    pair = retrofit(trained(small_net(nn.Identity, 1, 1), x, y, 100, "normal"), "normal", (x, y))
    before, noisy = predict(*pair, 2 * x).uncertainty, (new, wanted + torch.randn(200))
    factor = calibrate(*pair, noisy)
    assert factor > 2
    assert_close(predict(*pair, 2 * x).uncertainty, factor**2 * before)
    assert_close(
        predict(*one_pass(*pair, noisy), 2 * x).uncertainty, factor**2 * before, rtol=0.01, atol=0
    )
    assert diagnose(*pair, (x, y)).disagreement > 0


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_any_mode_of_autograd_gives_the_same(mode):
    (x, y), net = line(), small_net(features=3, outputs=1)
    expected = predict(*retrofit(net, "normal", (x, y)), x).uncertainty
    with mode():
        pair = retrofit(net, "normal", (x.clone(), y.clone()))
        uncertainties = predict(*pair, x.clone()).uncertainty, ep.export(*pair)(x.clone())[1]
    assert_close(uncertainties, (expected, expected))
    assert not uncertainties[1].requires_grad and all(p.grad is None for p in net.parameters())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"holdout": 0.2}, "seen them all"),
        ({"scale": "full"}, "scale must be"),
        ({"epochs": 3}, "takes no epochs"),
        ({"data": iter([classes()])}, "more than once"),
        ({"data": (torch.randn(5, 4), torch.full((5,), 7))}, "out of range"),
        ({"data": (torch.randn(5, 4), torch.full((5,), -100))}, "Every target is missing"),
        ({"likelihood": lambda out, y: out.sum(1)}, "one head"),
        ({"net": small_net(outputs=20), "sites": "all"}, "sites='output'"),
        ({"net": small_net(outputs=20), "scale": "low_rank"}, "scale='kronecker'"),
        ({"net": small_net(outputs=5000)}, "4,096 outputs"),
    ],
)
def test_bad_input_is_refused_by_name(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        retrofit(**{"net": small_net(), "likelihood": "categorical", "data": classes()} | change)


def test_what_would_mislead_is_refused():
    pair = retrofit(small_net(), "categorical", data := classes())
    with pytest.raises(TypeError, match="retrofit"):
        fit(*pair, data, epochs=1)
    with pytest.raises(TypeError, match="sample_outputs"):
        sample_network(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "bert", "gpt2"])
def test_libraries_models_go_in_as_they_are(name):
    if name in ("bert", "gpt2"):
        import transformers

        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            name, **sizes, vocab_size=30, num_labels=40, pad_token_id=0
        )
        net, ids = (
            transformers.AutoModelForSequenceClassification.from_config(config),
            torch.randint(1, 30, (24, 6)),
        )
        x = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        data = [x | {"labels": torch.randint(4, (24,))}]
    else:
        import torchvision

        net, x = torchvision.models.get_model(name), torch.randn(24, 3, 32, 32)
        data = x, torch.randint(1000, (24,))
    pair = retrofit(net, "categorical", data, data)
    prediction, served = predict(*pair, x), ep.export(*pair, unfamiliarity=True)(x)
    assert "the output layer" in pair[1].summary() and prediction.disagreement.min() > 0
    assert_close(
        (served[0], served[3]), (prediction.mean, prediction.unfamiliarity), atol=1e-3, rtol=1e-3
    )
    if isinstance(x, dict):  # Padding changes nothing.
        padded = {key: functional.pad(value, (0, 3)) for key, value in x.items()}
        assert_close(
            predict(*pair, padded).unfamiliarity, prediction.unfamiliarity, atol=0.02, rtol=0
        )
