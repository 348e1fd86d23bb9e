"""These run under both ArviZ 0.23 and 1.x."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_value
from scipy import stats

from pyro_empatch import EnsemblePatchGuide, lift, to_arviz
from pyro_empatch.diagnostics import plot_marginals
from pyro_empatch.network import init_to_network

from ..scenarios import (
    classes,
    classifier,
    exact_posterior,
    free_classifier,
    line,
    linear_model,
    network_with,
    regressor,
    small_net,
)

NEW = int(az.__version__.partition(".")[0]) >= 1


def test_groups_of_a_lifted_model_and_the_netcdf_round_trip(tmp_path):
    x, y = classes(12)
    model, guide = free_classifier(coupling="joint", sigma=0)
    with pytest.warns(UserWarning, match="too few: 5 distinct"):
        data = to_arviz(
            model,
            guide,
            x,
            y=y,
            num_samples=10,
            prior=True,
            predictions=x[:3],
            dims={"x": ["data", "feature"], "3.bias": ["label"]},
            coords={"label": list("abc"), "data": range(100, 112)},
            batch_size=5,
        )
    assert type(data).__name__ == ("DataTree" if NEW else "InferenceData")
    assert list(data.posterior.data_vars) == list(model.site_names)
    assert data.posterior["3.bias"].sel(label="b").shape == (1, 10)
    assert data.constant_data["x"].dims == ("data", "feature")
    assert data.observed_data["obs"].sel(data=105) == y[5].item()
    assert data.predictions["obs"].shape == (1, 10, 3)
    assert data.prior_predictive["obs"].shape == (1, 10, 12)
    assert data.prior["3.weight"].std() == pytest.approx(1, abs=0.2)
    for draw, k in enumerate(data.sample_stats["component"].values[0]):
        values = {name: means[k] for name, means in guide.components().items()}
        expected = network_with(model.net, values)(x).log_softmax(1)[range(12), y].detach()
        np.testing.assert_allclose(data.log_likelihood["obs"][0, draw], expected, atol=1e-6)
        np.testing.assert_array_equal(data.posterior["3.bias"][0, draw], values["3.bias"].detach())
    data.to_netcdf(tmp_path / "fit.nc")
    again = az.from_netcdf(tmp_path / "fit.nc")
    for group in ("posterior", "log_likelihood", "sample_stats", "predictions_constant_data"):
        assert again[group].equals(data[group])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classify", [False, True])
def test_arviz_own_tools_accept_it(classify):
    pair, (x, y) = (classifier(), classes()) if classify else (regressor(), line())
    data = to_arviz(*pair, x, y, num_samples=40, sites="output")
    assert len(az.summary(data)) == (21 if classify else 7)
    if NEW:
        plot = az.plot_ppc_rootogram if classify else az.plot_ppc_dist
        assert plot(data, backend="matplotlib").viz["figure"].item().axes
    else:
        assert az.plot_ppc(data, num_pp_samples=5).lines
    assert plot_marginals({"a": data, "b": data}, ["3.bias"]).axes
    plt.close("all")


def at_posterior(x, y, sigma=None):
    mean, covariance = exact_posterior(x, y)
    start = {"init_loc_fn": init_to_value(values={"w": mean}), "init_spread": 0}
    return EnsemblePatchGuide(linear_model, sigma=sigma or covariance.sqrt().item(), **start)


def test_loo_of_an_exact_posterior_is_exact():
    x, y = line(20, 1)
    data = to_arviz(linear_model, at_posterior(x, y), x, y, num_samples=800)
    exact = 0
    for i in range(20):
        mean, covariance = exact_posterior(x, y, (torch.arange(20) != i).float())
        exact += stats.norm.logpdf(y[i], x[i] @ mean, (x[i] @ covariance @ x[i] + 0.25).sqrt())
    with warnings.catch_warnings(action="ignore"):
        loo = az.loo(data)
    assert (loo.elpd if NEW else loo.elpd_loo) == pytest.approx(exact, abs=0.2)


def test_it_warns_where_loo_would_flatter():
    x, y = line(20, 1)
    with pytest.warns(UserWarning, match="too alike"):
        to_arviz(linear_model, at_posterior(x, y, 1e-3), x, y, num_samples=110)
    with pytest.warns(UserWarning, match="too few: 1 distinct"):
        to_arviz(linear_model, AutoDelta(linear_model), x, y, num_samples=110)


def test_a_hand_written_model_with_plates_and_odd_names(tmp_path):
    def model(scale, y=None, *, shift):
        mu = pyro.sample("top/mu", dist.Normal(shift, 1.0))
        pyro.factor("extra", -mu.square())
        with pyro.plate("school", len(scale)), pyro.poutine.scale(scale=7.0):
            theta = pyro.deterministic("theta", mu + pyro.sample("z", dist.Normal(0.0, 1.0)), 0)
            pyro.sample("y", dist.Normal(theta, scale), obs=y)

    scale, y = np.array([1.0, 2, 3]), np.array([0.5, -1, 2])
    with pytest.warns(UserWarning, match="too few"):
        guide = EnsemblePatchGuide(model, sigma=1e-6)
        data = to_arviz(
            model,
            guide,
            scale,
            y,
            shift=2.0,
            num_samples=6,
            prior=True,
            coords={"school": list("abc")},
        )
    assert set(data.posterior.data_vars) == set(data.prior.data_vars) == {"top.mu", "z", "theta"}
    assert list(data.constant_data.data_vars) == ["scale"]
    assert (
        data.posterior["theta"].dims == data.log_likelihood["y"].dims == ("chain", "draw", "school")
    )
    expected = stats.norm.logpdf(y, data.posterior["theta"], scale)
    np.testing.assert_allclose(data.log_likelihood["y"], expected, atol=1e-5)
    assert (data.posterior_predictive["y"].std("draw") > 0.1).all()
    data.to_netcdf(tmp_path / "fit.nc")


def test_the_patch_is_the_default_when_all_weights_are_lifted():
    x, _ = classes()
    model = lift(small_net(), "categorical", num_data=40, sites="all")
    data = to_arviz(model, AutoNormal(model, init_loc_fn=init_to_network), x, num_samples=3)
    assert list(data.posterior.data_vars) == ["1.weight", "1.bias", "3.weight", "3.bias"]


def test_an_export_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match=r"GiB.*Lower num_samples"):
        to_arviz(*classifier(), *classes(10**5), num_samples=10**6, batch_size=10**5)


def test_the_prior_groups_of_the_default_guide_have_the_networks_own_sites():
    model, guide = classifier()
    data = to_arviz(model, guide, *classes(), num_samples=3, prior=True, log_likelihood=False)
    assert list(data.prior.data_vars) == list(model.site_names)
    assert list(data.posterior.data_vars) == [*model.site_names, "3._in_gain"]
