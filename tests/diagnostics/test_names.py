"""ArviZ's groups hold the rows that are data under their labels, and names stay text."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from pyro_empatch import predict, to_arviz
from pyro_empatch.diagnostics import plot_marginals, plot_reliability, plot_risk_coverage

from ..scenarios import classes, classifier

pytestmark = pytest.mark.filterwarnings("ignore:az.loo")
DRAWS, Y = {"mu": torch.linspace(0.5, 1.5, 7)}, torch.tensor([1.0, torch.nan, 2, 3, torch.nan])


@pytest.mark.parametrize("way", ["handler", "method", "distribution"])
def test_missing_rows_are_neither_observed_nor_counted(way):
    def model(y):
        mu, seen = pyro.sample("mu", dist.Normal(0.0, 1.0)), ~y.isnan()
        with pyro.plate("day", 5), poutine.mask(mask=seen if way == "handler" else True):
            kind = dist.NanMaskedNormal if way == "distribution" else dist.Normal
            fn = kind(mu, torch.tensor(1.0))
            pyro.sample("obs", fn.mask(seen) if way == "method" else fn, obs=y)

    exported = to_arviz(model, DRAWS, Y, coords={"day": list("mtwhf")})
    np.testing.assert_array_equal(exported.observed_data["obs"], Y)
    assert exported.log_likelihood["day"].values.tolist() == list("mwh")
    expected = dist.Normal(DRAWS["mu"][:, None], 1.0).log_prob(Y[[0, 2, 3]])
    np.testing.assert_allclose(exported.log_likelihood["obs"][0], expected, rtol=1e-5)


@pytest.mark.parametrize("one_plate", [False, True])
def test_censored_rows_in_a_factor_are_part_of_the_one_likelihood(one_plate):
    times, ended = torch.tensor([1.0, 2, 4, 4]), torch.tensor([True, True, False, False])

    def model():
        rate = pyro.sample("mu", dist.Gamma(2.0, 2.0))
        pyro.factor("belief", -rate)
        if one_plate:
            with pyro.plate("rows", 4):
                pyro.sample("obs", dist.Exponential(rate).mask(ended), obs=times)
                pyro.factor("survived", -rate * times * ~ended)
            return
        with pyro.plate("ended", 2):
            pyro.sample("obs", dist.Exponential(rate), obs=times[:2])
        with pyro.plate("running", 2):
            pyro.factor("survived", -rate * times[2:])

    (terms,) = to_arviz(model, DRAWS).log_likelihood.data_vars.values()
    rate = DRAWS["mu"][:, None]
    np.testing.assert_allclose(terms[0], ended * rate.log() - rate * times, rtol=1e-5)


@pytest.mark.parametrize(("site", "plate"), [("draw", "a/b"), ("level", "level_"), ("x", "chain")])
def test_names_that_clash_keep_their_labels(site, plate, tmp_path):
    def model():
        with pyro.plate(plate, 2):
            pyro.sample(site, dist.Normal(0.0, 1.0))

    dim, samples = plate.rstrip("_"), {site: torch.randn(5, 2)}
    exported = to_arviz(model, samples, dims={site: [dim]}, coords={dim: ["up", "down"]})
    (variable,) = exported.posterior.data_vars.values()
    assert variable[variable.dims[-1]].values.tolist() == ["up", "down"]
    np.testing.assert_array_equal(variable[0], samples[site])
    exported.to_netcdf(str(tmp_path / "fit.nc"))


def test_names_in_plots_are_shown_as_typed():
    names, (x, y) = ["_first", r"$\nothing$"], classes()
    named = dict.fromkeys(names, predict(*classifier(), x))
    posterior = to_arviz(lambda: pyro.sample("mu", dist.Normal(0.0, 1.0)), DRAWS)
    figures = [plot(named, y).figure for plot in (plot_reliability, plot_risk_coverage)]
    for figure in (*figures, plot_marginals(dict.fromkeys(names, posterior))):
        figure.canvas.draw()  # As mathematics, the second name would raise.
        texts = {text.get_text().split(" (")[0] for text in figure.findobj(plt.Text)}
        assert set(names) <= texts
    plt.close("all")


def test_a_plate_with_a_slash_takes_its_labels_without_dims():
    def model():
        with pyro.plate("shop/floor", 2):
            pyro.sample("rent", dist.Normal(0.0, 1.0))

    exported = to_arviz(model, {"rent": torch.randn(5, 2)}, coords={"shop/floor": ["up", "down"]})
    assert exported.posterior["rent"]["shop.floor"].values.tolist() == ["up", "down"]
