import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from pyro.infer import MCMC, NUTS
from torch.utils.data import DataLoader, TensorDataset

from pyro_empatch import EnsemblePatchGuide, diagnostics, evaluate, predict

from ..scenarios import classes, classifier, exact_posterior, fit, line, linear_model, regressor


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_collapse_is_reported_with_its_cure():
    data, guide = line(), EnsemblePatchGuide(linear_model, 3, sigma=1e-6)
    fit(linear_model, guide, data, epochs=400, lr=0.1)
    with pytest.warns(UserWarning, match="collapsed.*bootstrap=True, anchor=True"):
        report = diagnostics.diagnose(linear_model, guide, data)
    assert (
        report.collapsed and report.sites.loc["w", "relative"] < 0.01 and "collapsed" in str(report)
    )


def test_a_narrow_but_true_posterior_is_no_collapse():
    x, y = line(2000)
    guide = EnsemblePatchGuide(linear_model, 100, coupling="joint")
    guide(x, y)
    means = torch.distributions.MultivariateNormal(*exact_posterior(x, y)).sample((100,))
    guide.components()["w"].data = means
    report = diagnostics.diagnose(linear_model, guide, (x, y))
    assert not report.collapsed and report.disagreement < 0.01
    assert report.effective_parameters == pytest.approx(3, rel=0.25)
    assert report.sites.loc["w", "spread"] == pytest.approx(
        means.var(0, correction=0).mean().sqrt().item(), rel=1e-3
    )


def test_compare_pairs_the_rows_of_guides_and_nuts():
    train, (x, y) = line(), line(60)
    mcmc = MCMC(NUTS(linear_model), 50, 50, disable_progbar=True)
    mcmc.run(*train)
    untrained = regressor(coupling="joint", gains=None)
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
    table = diagnostics.compare({"network": untrained[1], "nuts": mcmc}, loader)
    log_probs = torch.distributions.Normal(mcmc.get_samples()["w"] @ x.T, 0.5).log_prob(y)
    best = log_probs.exp().mean(0).log()
    difference = predict(*untrained, x).log_prob(y) - best
    assert list(table.index) == ["nuts", "network"]
    assert table.loc["nuts", "elpd"] == pytest.approx(best.sum().item(), rel=1e-5)
    assert table.loc["network", "elpd_diff"] == pytest.approx(difference.sum().item(), rel=1e-4)
    assert table.loc["network", "dse"] == pytest.approx(difference.std().item() * 60**0.5, rel=1e-4)
    assert table["parameters"].tolist() == [150, 24 + 1 + 5 * (12 + 7)]
    assert table.loc["nuts", "weight"] > 0.9 and 0.75 < table.loc["nuts", "coverage"] <= 1


def test_plots_for_classes_show_the_numbers():
    x, y = classes(300)
    pair = classifier()
    prediction, scores = predict(*pair, x), evaluate(*pair, (x, y))
    ax = diagnostics.plot_reliability({"ours": prediction}, y, bins=1)
    point = [prediction.mean.amax(1).mean(), scores["accuracy"]]
    np.testing.assert_allclose(ax.lines[1].get_xydata()[0], point, rtol=1e-5)
    assert f"{scores['ece']:.3f}" in ax.get_legend().texts[0].get_text()
    ax = diagnostics.plot_severity({"ours": [{"nll": 1.0}, {"nll": 3.0}]})
    assert ax.lines[0].get_xydata().tolist() == [[0, 1], [1, 3]]
    order = prediction.uncertainty.argsort()
    ax = diagnostics.plot_uncertainty(
        predict(*pair, x[order[:100]]), predict(*pair, x[order[200:]])
    )
    assert ax.get_title() == "AUROC 1.000"


def test_plots_for_regression_show_the_numbers():
    x, y = line(3000, 1)
    prediction = predict(linear_model, {"w": -torch.ones(1, 1)}, x)
    nominal, observed = diagnostics.plot_coverage(prediction, y).lines[1].get_data()
    np.testing.assert_allclose(observed, nominal, atol=0.03)
    ax = diagnostics.plot_bands(x, prediction, probs=[0.9], data=(x, y))
    position, edge = ax.collections[0].get_paths()[0].vertices.T
    np.testing.assert_allclose(np.abs(edge + position), 0.5 * 1.6449, atol=1e-3)
    with pytest.raises(TypeError, match="for classes"):
        diagnostics.plot_reliability(prediction, y)
