"""What fine-tuning needs: a harmless prior, a small patch, and gains of every kind."""

import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import nn
from torch.testing import assert_close

from models import torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.training import DirectLoss

from ..scenarios import assert_same, classes, fit, seeded_mean, small_net, state_of


def trained_looking():
    net = small_net(nn.LayerNorm)
    nn.init.uniform_(net[1].weight, 0.5, 1.5)
    return net


def prior_gradient(model, guide, loss):
    """The gradient that is left when the likelihood is made flat."""
    weights = {"0.weight": model.net[0].weight, **guide.components()}
    with torch.no_grad():
        for weight in weights.values():
            weight += 0.25
    gradients = torch.autograd.grad(loss(), list(weights.values()))
    return {name: (w.detach(), g) for (name, w), g in zip(weights.items(), gradients, strict=True)}


def flat(output):
    return dist.Categorical(logits=0 * output)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize(
    ("make", "centre", "moved"),
    [
        (trained_looking, "auto", True),
        (trained_looking, "zero", False),
        (small_net, "auto", False),
        (small_net, "start", True),
    ],
)
def test_the_priors_centre(make, centre, moved, direct):
    model = lift(make(), flat, num_data=40, prior_scale=0.5, prior_centre=centre)
    guide, data = EnsemblePatchGuide.map(model), classes()
    objective = DirectLoss(model, guide)

    def loss():
        return (
            40 * objective(*data)
            if direct
            else Trace_ELBO().differentiable_loss(model, guide, *data)
        )

    loss()
    for weight, gradient in prior_gradient(model, guide, loss).values():
        assert_close(gradient, 4 * (torch.full_like(weight, 0.25) if moved else weight))


@pytest.mark.parametrize("direct", [True, False])
def test_a_prior_for_each_site(direct):
    priors = {"all": dist.Laplace(0.0, 2.0), "1.weight": dist.StudentT(3.0, 1.0, 0.1)}
    priors |= {"3.bias": dist.MultivariateNormal(torch.ones(3), torch.eye(3) + 0.5)}
    model = lift(small_net(), flat, num_data=40, prior=priors)
    guide, data = EnsemblePatchGuide.map(model), classes()
    objective = DirectLoss(model, guide)

    def loss():
        return (
            40 * objective(*data)
            if direct
            else Trace_ELBO().differentiable_loss(model, guide, *data)
        )

    for name, (weight, gradient) in prior_gradient(model, guide, loss).items():
        log_prob = priors.get(name, priors["all"]).log_prob(weight.requires_grad_()).sum()
        assert_close(gradient, -torch.autograd.grad(log_prob, weight)[0])


def test_fit_finds_the_modes_of_priors_of_ones_own():
    priors = {"0": dist.Normal(0.3, 0.1), "1.weight": dist.Gamma(9.0, 4.0)}
    model = lift(small_net(nn.LayerNorm), flat, num_data=40, prior=priors)
    fit(model, guide := EnsemblePatchGuide.map(model), classes(), epochs=150, lr=0.05)
    assert_close(model.net[0].weight, torch.full((6, 4), 0.3), atol=0.01, rtol=0)
    assert_close(guide.median()["1.weight"], torch.full((6,), 2.0), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (dist.HalfNormal(1.0), "point estimate"),
        ({"3.weight": dist.HalfNormal(1.0)}, "starts outside"),
        ({"1.bias": dist.Normal(torch.zeros(2), 1.0)}, "broadcast"),
        ({"1.bais": dist.Normal(0.0, 1.0)}, "Did you mean"),
        (0.1, "prior_scale"),
    ],
)
def test_a_prior_that_cannot_work_is_refused(prior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lift(small_net(), "categorical", num_data=9, prior=prior)


def embedder():
    net = nn.Sequential(nn.Embedding(20, 8), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 2))
    nn.init.normal_(net[0].weight, std=0.02)
    model = lift(net, "categorical", num_data=120)
    return model, EnsemblePatchGuide(model)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 5.0}])
def test_embedding_rows_that_the_data_never_touch_keep_their_values(options):
    (model, guide), ids = embedder(), torch.randint(10, (120, 4))
    before = model.net[0].weight[10:].detach().clone()
    fit(model, guide, (ids, ids[:, 0] % 2), epochs=60, lr=1e-3, **options)
    assert (model.net[0].weight[10:] - before).norm() < 0.01 * before.norm()


def test_a_checkpoint_keeps_the_priors_centre(tmp_path):
    def run(seed, stop=None, **options):
        torch.manual_seed(seed)
        pair = embedder()
        fit(
            *pair,
            (ids, ids[:, 0] % 2),
            epochs=4,
            callbacks=[lambda e: 1 / (e.number != stop)],
            **options,
        )
        return state_of(*pair)

    ids = torch.randint(10, (120, 4))
    with pytest.raises(ZeroDivisionError):
        run(0, 2, checkpoint=tmp_path / "run")
    assert_same(run(1, checkpoint=tmp_path / "run"), run(0))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize(
    ("make", "head"), [(gpt2, "transformer.wte.weight"), (torchvision_resnet, "fc.weight")]
)
def test_a_wide_or_tied_output_matrix_is_not_copied_but_is_found_by_name(make, head):
    net = make()
    guide = EnsemblePatchGuide(model := lift(net, "categorical", num_data=9))
    replaced = sum(net.get_parameter(name).numel() for name in model.site_names)
    extra = sum(p.numel() for p in guide.parameters()) - replaced
    assert 0 < extra < 0.1 * sum(p.numel() for p in net.parameters())
    assert_same(guide.components()[head][4], net.get_parameter(head).detach())


def test_a_file_brings_its_copies_of_a_wide_matrix(tmp_path):
    def pair(**options):
        net = nn.Sequential(
            nn.Linear(4, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 50)
        )
        model = lift(net, "categorical", num_data=9)
        return model, EnsemblePatchGuide(model, **options)

    old, new, x = pair(sites="all", init_spread=0.3), pair(), torch.randn(3, 4)
    save(tmp_path / "fit", *old)
    assert not new[1].components()["3.weight"].std(0).any()
    load(tmp_path / "fit", *new)
    assert_same(seeded_mean(*new, x), seeded_mean(*old, x))


class OnePlusRMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), 0.5))

    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:]) * (1 + self.weight)


def zero_gain(size):
    nn.init.zeros_((norm := nn.BatchNorm1d(size)).weight)
    return norm


@pytest.mark.parametrize(("norm", "size"), [(OnePlusRMSNorm, 0.5), (zero_gain, 1.0)])
def test_a_gain_is_spread_by_its_size_or_else_by_one(norm, size):
    model = lift(small_net(norm), "categorical", num_data=9)
    guide = EnsemblePatchGuide(model, init_spread=0.2, gains=None)
    assert_close(guide.components()["1.weight"].std(0, correction=0), torch.full((6,), 0.2 * size))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_a_bfloat16_networks_patch_takes_the_steps_that_a_float32_ones_does(norm):
    def travel(dtype):
        torch.manual_seed(0)
        model = lift(small_net(norm).to(dtype), "categorical", num_data=40)
        guide = EnsemblePatchGuide(model)
        start = guide.components()["1.weight"].detach().clone()
        fit(model, guide, data, epochs=30, lr=1e-3)
        assert predict(model, guide, data[0]).mean.dtype == torch.float32
        return float((guide.components()["1.weight"].detach() - start).abs().mean())

    data = classes()
    assert travel(torch.bfloat16) == pytest.approx(travel(torch.float32), rel=0.2)


def test_fine_tuning_starts_with_little_noise_and_a_retrofit_has_no_factors():
    tuned, frozen = (
        EnsemblePatchGuide(lift(trained_looking().requires_grad_(on), "categorical", num_data=9))
        for on in (True, False)
    )
    assert 0 < tuned.variance()["3._in_gain"].max() < 0.06**2
    assert list(frozen.components()) == list(frozen.model.site_names)


@pytest.mark.parametrize("trained", [False, True])
def test_a_trained_network_without_norms_is_centred_on_its_start(trained):
    (x, y), net = classes(), nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(50 * trained):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    nodes = poutine.trace(lift(net, "categorical", num_data=40)).get_trace(None).nodes
    assert_close(nodes["2.weight"]["fn"].mean, net[2].weight.detach() * trained)
