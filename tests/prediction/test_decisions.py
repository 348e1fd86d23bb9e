"""Raw outputs, sets and intervals with a guarantee, abstaining, and unfamiliar inputs."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.diagnostics import plot_risk_coverage, risk_coverage, unfamiliar_auroc
from pyro_empatch.prediction import Conformal, calibrate, sample_network, sample_outputs

from ..scenarios import classes, classifier


def two_outputs(likelihood="normal"):
    net = nn.Linear(2, 2)
    net.weight.data, net.bias.data = torch.eye(2), torch.zeros(2)
    model = lift(net, likelihood, num_data=9)
    return model, EnsemblePatchGuide.map(model)


def rows(count):
    x = torch.randn(count, 2)
    return x, x + torch.tensor([0.1, 3.0]) * torch.randn(count, 2)


def test_raw_outputs_are_those_of_each_component():
    (model, guide), (x, _) = classifier(coupling="joint", sigma=0), classes()
    outputs = sample_outputs(model, guide, x, batch_size=16)
    expected = torch.stack([sample_network(model, guide, component=k)(x) for k in range(5)])
    assert_close(
        *(draws[draws[:, 0, 0].argsort()] for draws in (outputs, expected)), atol=1e-4, rtol=0
    )


def test_intervals_from_nineteen_rows_cover_each_output_at_each_level_exactly_on_average():
    pair, (x, y), covered = two_outputs(), rows(200), []
    new = predict(*pair, x)
    for _ in range(200):
        held = rows(19)
        lower, upper = Conformal(predict(*pair, held[0]), held[1]).interval(new, [0.5, 0.9])
        y = x + torch.tensor([0.1, 3.0]) * torch.randn(200, 2)
        covered.append(((lower <= y) & (y <= upper)).float().mean(1))
    assert_close(
        torch.stack(covered).mean(0), torch.tensor([[0.5] * 2, [0.9] * 2]), atol=0.02, rtol=0
    )


def test_sets_hold_as_many_held_out_labels_as_the_rank_says():
    (x, y), pair = classes(49), classifier()
    prediction = predict(*pair, x)
    sets = Conformal(prediction, y).sets(prediction, [0.5, 0.9])
    assert sets[:, torch.arange(49), y].sum(1).tolist() == [25, 45]
    with pytest.raises(ValueError, match="at least 99"):
        Conformal(prediction, y).sets(prediction, 0.99)


@pytest.mark.parametrize("likelihood", ["normal", "student_t"])
def test_calibrating_for_coverage_takes_each_outputs_conformal_rank(likelihood, tmp_path):
    (x, y), pair, loaded = rows(29), two_outputs(likelihood), two_outputs(likelihood)
    calibrate(*pair, (x, y), coverage=0.8)
    save(tmp_path / "fit", *pair)
    load(tmp_path / "fit", *loaded)
    quantile = 1.28155 if likelihood == "normal" else 1.49025  # Student's, at 2 + e.
    expected = (y - x).abs().sort(0).values[23] / quantile
    assert_close(loaded[0].likelihood.temperature, expected, rtol=3e-3, atol=0)
    with pytest.raises(ValueError, match="at least 9"):
        calibrate(*pair, rows(8), coverage=0.9)


def test_a_few_rows_without_a_mistake_do_not_promise_certainty():
    (model, guide), x = classifier(), classes(20)[0]
    calibrate(model, guide, (x, predict(model, guide, x).mean.argmax(1)))
    assert predict(model, guide, x).mean.amax(1).mean() < 0.97


def test_several_levels_give_the_intervals_of_each():
    prediction = predict(*two_outputs(), rows(5)[0])
    assert_close(
        [end[1] for end in prediction.interval([0.5, 0.9])], list(prediction.interval(0.9))
    )


def test_the_risk_is_the_error_rate_of_the_least_doubtful_rows():
    (x, y), pair = classes(), classifier()
    y[:5] = -100
    prediction = predict(*pair, x)
    curve, order = risk_coverage(prediction, y), prediction.uncertainty[5:].argsort()
    wrong = (prediction.mean.argmax(1) != y)[5:][order].double()
    assert curve["risk"].tolist() == pytest.approx((wrong.cumsum(0) / torch.arange(1, 36)).tolist())
    assert plot_risk_coverage(prediction, y).lines[0].get_xdata()[6] == pytest.approx(0.2)


def test_the_auroc_is_scikit_learns():
    pair = classifier()
    known, strange = predict(*pair, classes()[0]), predict(*pair, 0.2 * classes(25)[0])
    doubts = torch.cat([known.disagreement, strange.disagreement])
    expected = roc_auc_score([0] * 40 + [1] * 25, doubts)
    assert unfamiliar_auroc(known, strange, "disagreement") == pytest.approx(expected)


def test_conformal_covers_each_class_each_group_and_each_channel():
    x, y = classes(6000)
    pair, shop = classifier(), np.array(["a", "b"])[(y == 0).long()]
    held, new = predict(*pair, x[:3000]), predict(*pair, x[3000:])
    by_class = Conformal(held, y[:3000], by_class=True).sets(new, 0.8)
    by_shop = Conformal(held, y[:3000], groups=shop[:3000]).sets(new, 0.8, groups=shop[3000:])
    for sets, groups in ((by_class, y[3000:].numpy()), (by_shop, shop[3000:])):
        covered = sets[range(3000), y[3000:]].numpy()
        assert all(abs(covered[groups == group].mean() - 0.8) < 0.05 for group in set(groups))
    with pytest.raises(ValueError, match="'c' had no held-out rows"):
        Conformal(held, y[:3000], groups=shop[:3000]).sets(new, groups=["c"] * 3000)
    assert Conformal(held, y[:3000] % 2, by_class=True).sets(new)[:, 2].all()

    model, x = lift(nn.Conv1d(2, 2, 1), "normal", num_data=9), torch.zeros(2000, 2, 3)
    y = torch.randn(2000, 2, 3) * torch.tensor([[1.0], [30.0]])
    prediction = predict(model, EnsemblePatchGuide.map(model), x[:1000])
    lower, upper = Conformal(prediction, y[:1000]).interval(prediction, 0.8)
    assert (((lower < y[1000:]) & (y[1000:] < upper)).float().mean((0, 2)) - 0.8).abs().max() < 0.03


def test_sets_of_bare_probabilities_ask_for_a_prediction():
    x, y = classes()
    prediction = predict(*classifier(), x)
    with pytest.raises(TypeError, match="needs a Prediction from predict, not a Tensor"):
        Conformal(prediction, y).sets(prediction.mean)


def test_calibrating_on_rows_without_a_mistake_does_no_harm_on_new_ones():
    def labelled(count):
        x = torch.randn(count, 2) * 4
        return x, torch.distributions.Categorical(logits=x).sample()

    pair, held, (x, y) = two_outputs("categorical"), labelled(20)[0], labelled(3000)
    best = -predict(*pair, x).log_prob(y).mean()  # The network's logits are the true ones.
    calibrate(*pair, (held, held.argmax(1)))
    assert -predict(*pair, x).log_prob(y).mean() < 1.3 * best
