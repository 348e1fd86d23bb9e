"""Masks, weights, soft labels, counts, several heads and losses, against plain torch at K=1."""

import copy

import pytest
import torch
from pyro.infer import Trace_ELBO
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save, to_arviz
from pyro_empatch.network import Loss, Weighted
from pyro_empatch.prediction import calibrate, sample_network
from pyro_empatch.training import DirectLoss

from ..scenarios import classes, fit, small_net

ROWS = 12
X = (torch.arange(48.0) ** 2).sin().view(ROWS, 4)
LABELS, WEIGHTS = X[:, :3].argmax(1), torch.arange(ROWS) / 4
SOME = torch.where(torch.arange(ROWS) % 4 == 0, -100, LABELS)
SOFT, BITS, COUNTS = X[:, :3].softmax(1), (X[:, :3] > 0).float(), (3 * X[:, :3]).abs().floor()
GAPS = torch.where(X[:, 1:] > 0.6, torch.nan, X[:, :3])
THREE = torch.tensor([0.5, 1.0, 3.0])


def point(net, likelihood, rows=ROWS, **options):
    model = lift(net, likelihood, num_data=rows, prior_scale=1e6, **options)
    return model, EnsemblePatchGuide.map(model)


def entropy(y, **options):
    return lambda out: functional.cross_entropy(out, y, reduction="none", **options)


def binary(y, **options):
    return lambda out: functional.binary_cross_entropy_with_logits(
        out, y, reduction="none", **options
    )


def normal(y):
    return lambda out: -torch.distributions.Normal(out, 1).log_prob(y.nan_to_num()) * ~y.isnan()


SMOOTH = {"label_smoothing": 0.2}
CASES = {
    "ignored": ("categorical", SOME, {}, entropy(SOME)),
    "own index": (
        "categorical",
        SOME.where(SOME >= 0, 255).byte(),
        {"ignore_index": 255},
        entropy(SOME),
    ),
    "soft": ("categorical", SOFT, {}, entropy(SOFT)),
    "smoothed": ("categorical", SOME, SMOOTH, entropy(SOME, **SMOOTH)),
    "class weights": (
        "categorical",
        SOFT,
        {"class_weight": THREE, **SMOOTH},
        entropy(SOFT, weight=THREE, **SMOOTH),
    ),
    "row weights": (
        "categorical",
        Weighted(SOME, WEIGHTS),
        {},
        lambda out: entropy(SOME)(out) * WEIGHTS,
    ),
    "positive weights": (
        "bernoulli",
        BITS,
        {"pos_weight": THREE.tolist()},
        binary(BITS, pos_weight=THREE),
    ),
    "soft bits": ("bernoulli", SOFT, {}, binary(SOFT)),
    "missing bits": (
        "bernoulli",
        BITS.where(~GAPS.isnan(), -100),
        {},
        lambda out: binary(BITS)(out) * ~GAPS.isnan(),
    ),
    "missing values": ("normal", GAPS, {}, normal(GAPS)),
    "poisson": (
        "poisson",
        COUNTS.long(),
        {},
        lambda out: out.exp() - COUNTS * out + (COUNTS + 1).lgamma(),
    ),
    "loss": (nn.HuberLoss(), SOFT, {}, lambda out: functional.huber_loss(out, SOFT) * ROWS),
    "loss by row": (
        lambda out, y: (out - y).abs(),
        Weighted(SOFT, WEIGHTS),
        {},
        lambda out: (out - SOFT).abs() * WEIGHTS[:, None],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_its_gradient_are_plain_torchs(case):
    likelihood, y, options, terms = CASES[case]
    net = small_net(nn.LayerNorm)
    model, guide = point(net, likelihood, **options)
    expected = terms(net(X)).sum() / ROWS
    gradient = torch.autograd.grad(expected, [net[0].weight, net[3].bias])
    direct = DirectLoss(model, guide)(X, y)
    assert_close(direct, expected)
    for loss in (direct, Trace_ELBO().differentiable_loss(model, guide, X, y) / ROWS):
        actual = torch.autograd.grad(loss, [net[0].weight, guide.components()["3.bias"]])
        assert_close((actual[0], actual[1][0]), gradient)
    history = fit(model, guide, (X, y), epochs=1, lr=0, batch_size=5)
    assert history.nll[0] == pytest.approx(expected.item(), rel=1e-4)


def test_vectorised_particles_respect_the_mask():
    model, guide = point(small_net(nn.LayerNorm), "categorical")
    many = Trace_ELBO(3, vectorize_particles=True, max_plate_nesting=1)
    assert many.loss(model, guide, X, SOME) == pytest.approx(
        Trace_ELBO().loss(model, guide, X, SOME)
    )


def test_the_negative_binomial_and_students_t_are_scipys():
    net = small_net(nn.LayerNorm)
    out = net(X).detach().double()
    model, guide = point(net, "negative_binomial")
    model.likelihood.log_scale.data = THREE.log()
    expected = stats.nbinom.logpmf(COUNTS, 1 / THREE, 1 / (1 + THREE * out.exp())).sum(1)
    assert predict(model, guide, X).log_prob(COUNTS).tolist() == pytest.approx(expected, rel=1e-4)
    model, guide = point(net, "student_t")
    model.likelihood.log_scale.data = THREE.log()
    expected = stats.t.logpdf(SOFT, 2 + torch.e, out, THREE).sum(1)
    assert predict(model, guide, X).log_prob(SOFT).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [(nn.Linear(2, 2), (64, 2, 2), -1), (nn.Conv2d(2, 2, 1), (64, 2, 3, 2), 1)],
)
def test_each_output_channel_learns_its_own_noise(layer, shape, axis):
    x, scales = torch.randn(shape), torch.tensor([0.1, 1.0])
    y = x + (torch.randn(shape).movedim(axis, -1) * scales).movedim(-1, axis)
    fit(*(pair := point(copy.deepcopy(layer), "normal", 64)), (x, y), epochs=200, lr=0.1)
    learned = predict(*pair, x).noise.movedim(axis, -1).reshape(-1, 2).mean(0).sqrt()
    assert_close(learned, scales, rtol=0.2, atol=0)


@pytest.mark.parametrize("likelihood", ["categorical", "normal"])
def test_a_row_without_targets_counts_nowhere_and_a_weight_counts_as_copies(likelihood):
    y = LABELS if likelihood == "categorical" else X[:, :3]
    counts = torch.arange(ROWS) % 3
    masked = y.masked_fill(
        (counts == 0).view(-1, *[1] * (y.dim() - 1)), -100 if y.dim() == 1 else torch.nan
    )
    copies = torch.arange(ROWS).repeat_interleave(counts)
    model = lift(small_net(nn.LayerNorm), likelihood, num_data=ROWS)
    pair = model, EnsemblePatchGuide(model, coupling="joint", gains=None)
    for given, rows in ((masked, counts > 0), (Weighted(y, counts), copies)):
        assert evaluate(*pair, (X, given)) == pytest.approx(
            evaluate(*pair, (X[rows], y[rows])), abs=1e-5
        )
        factors = (
            calibrate(*copy.deepcopy(pair), data) for data in ((X, given), (X[rows], y[rows]))
        )
        assert next(factors) == pytest.approx(next(factors), rel=1e-3)
    with pytest.warns(UserWarning, match="az.loo"):
        partial, whole = (to_arviz(*pair, X, own, num_samples=5) for own in (masked, y))
    partial, whole = (
        torch.tensor(d.log_likelihood["obs"].values[0]).sort(0).values for d in (partial, whole)
    )
    assert_close(partial, whole[:, counts > 0], atol=1e-4, rtol=0)


def test_pixels_without_labels_stay_out_of_the_scores():
    net, x, y = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 3, 3), torch.randint(4, (4, 3, 3))
    y[0] = 3
    scores = evaluate(*point(net, "categorical", 4, ignore_index=3), (x, y))
    assert scores["nll"] == pytest.approx(
        functional.cross_entropy(net(x), y, ignore_index=3).item()
    )
    assert scores["accuracy"] == pytest.approx(
        (net(x).argmax(1) == y)[y != 3].float().mean().item()
    )


def test_soft_labels_are_scored_by_their_cross_entropy():
    net = small_net(nn.LayerNorm)
    scores = evaluate(*point(net, "categorical"), {"x": X, "y": SOFT})
    assert scores["nll"] == pytest.approx(functional.cross_entropy(net(X), SOFT).item())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.out, self.aux = (
            small_net(nn.LayerNorm, 4, 5),
            nn.Linear(5, 3),
            nn.Linear(5, 3),
        )

    def forward(self, x):
        return {"out": self.out(self.body(x)), "aux": self.aux(self.body(x))}


def test_several_heads_train_on_a_mapping_of_targets(tmp_path):
    net, y, heads = (
        TwoHeads(),
        {"out": SOME, "aux": GAPS},
        {"out": "categorical", "aux": ("normal", 0.4)},
    )
    model, guide = point(net, heads)
    out = net(X)
    expected = (entropy(SOME)(out["out"]).sum() + 0.4 * normal(GAPS)(out["aux"]).sum()) / ROWS
    (gradient,) = torch.autograd.grad(expected, net.body[0].weight)
    for loss in (
        DirectLoss(model, guide)(X, y),
        Trace_ELBO().differentiable_loss(model, guide, X, y) / ROWS,
    ):
        assert_close(torch.autograd.grad(loss, net.body[0].weight)[0], gradient)
    before = evaluate(model, guide, (X, y))
    assert before["out/nll"] == pytest.approx(functional.cross_entropy(out["out"], SOME).item())
    fit(model, guide, (X, y), epochs=30)
    assert evaluate(model, guide, (X, y))["aux/rmse"] < 0.7 * before["aux/rmse"]
    calibrate(model, guide, (X, y), site="aux")
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", *(fresh := point(TwoHeads(), heads)))
    assert_close(*(predict(*pair, X, site="aux").noise for pair in (fresh, (model, guide))))
    assert set(
        to_arviz(model, guide, X, y, num_samples=2, log_likelihood=False).observed_data
    ) == set(y)


def test_an_auxiliary_head_takes_the_same_labels_or_is_named():
    x, y = classes()
    with pytest.warns(UserWarning, match="'aux' is in no loss"):
        fit(*point(TwoHeads(), "categorical", 40, output="out"), (x, y), epochs=1)
    fit(
        *(pair := point(TwoHeads(), dict.fromkeys(("out", "aux"), "categorical"), 40)),
        (x, y),
        epochs=60,
    )
    assert functional.cross_entropy(sample_network(*pair)(x)["aux"], y) < 0.4


def test_the_loss_that_a_network_returns():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_net(nn.LayerNorm)

        def forward(self, x, y=None):
            logits = self.net(x)
            return {
                "logits": logits,
                "loss": None if y is None else functional.multi_margin_loss(logits, y),
            }

    pair = point(net := Own(), Loss())
    expected = net(X, LABELS)["loss"]
    assert_close(DirectLoss(*pair)(X, LABELS), expected)
    assert evaluate(*pair, (X, LABELS)) == pytest.approx({"nll": expected.item()})
    assert_close(predict(*pair, X).mean, net(X)["logits"])


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda net: DirectLoss(*point(net, "categorical"))(X, LABELS, WEIGHTS), "Weighted"),
        (
            lambda net: evaluate(*point(net, "categorical"), (X, Weighted(LABELS, -WEIGHTS))),
            "none negative",
        ),
        (
            lambda net: evaluate(*point(net, "categorical"), (X, LABELS * 0 - 100)),
            "Every target is missing",
        ),
        (lambda net: evaluate(*point(net, "poisson"), (X, SOFT)), "support"),
        (lambda net: point(net, "normal", class_weight=THREE), "does not apply"),
        (lambda net: DirectLoss(*point(net, nn.MSELoss()))(X, Weighted(SOFT, WEIGHTS)), "each row"),
        (lambda net: evaluate(*point(net, "categorical"), (X, {"a": LABELS})), "several heads"),
    ],
)
def test_what_cannot_be_honoured_is_refused(work, message):
    with pytest.raises((ValueError, TypeError), match=message):
        work(small_net(nn.LayerNorm))
