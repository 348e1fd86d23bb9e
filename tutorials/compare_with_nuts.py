# %% [markdown]
# # Comparing with `AutoNormal` and NUTS
#
# A linear regression on scikit-learn's diabetes data, whose predictors are correlated.
# Run it with `python -m tutorials.compare_with_nuts`.

# %%
import os
import warnings
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_diabetes

from pyro_empatch import EnsemblePatchGuide, fit, predict, to_arviz
from pyro_empatch.diagnostics import compare, diagnose, plot_coverage, plot_marginals

STEPS, DRAWS = (40, 6) if os.environ.get("SHORT") else (6000, 500)
OUTPUT = Path("output")
pyro.set_rng_seed(0)

x, y = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
x, y = (x - x[:340].mean(0)) / x[:340].std(0), (y - y[:340].mean()) / y[:340].std()
train, test = (x[:340], y[:340]), (x[340:], y[340:])


def model(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        return pyro.sample("obs", dist.Normal(x @ w, noise), obs=y)


# %% [markdown]
# This posterior has one mode, so under the plain objective every component ends at it.
# `diagnose` says so, and names the cure.

# %%
plain = EnsemblePatchGuide(model)
fit(model, plain, train, epochs=STEPS // 3, lr=0.05)
with warnings.catch_warnings(action="ignore"):
    print(diagnose(model, plain, train))

# %% [markdown]
# The cure gives each component its own weights on the rows, and its own centre for the prior.

# %%
spread = EnsemblePatchGuide(model, 50, coupling="joint")
fit(model, spread, train, epochs=STEPS, lr=0.03, bootstrap=True, anchor=True)
print(diagnose(model, spread, train))

normal = AutoNormal(model)
fit(model, normal, train, epochs=STEPS // 3, lr=0.03)
mcmc = MCMC(NUTS(model, max_tree_depth=7), DRAWS)
mcmc.run(*train)
fits = {"plain": plain, "bootstrap and anchor": spread, "AutoNormal": normal, "NUTS": mcmc}

# %% [markdown]
# With 340 rows for 10 coefficients, held-out predictions hardly tell the fits apart: read each
# difference beside its standard error, `dse`. The coefficients do tell them apart. `AutoNormal`
# ignores correlations, which makes it far too sure about the correlated ones, 4 to 8.

# %%
print(compare(fits, test).round(3).to_string())
posteriors = {
    name: to_arviz(model, each, *train, num_samples=DRAWS, log_likelihood=False)
    for name, each in fits.items()
}
deviations = {name: data.posterior["w"].std(("chain", "draw")) for name, data in posteriors.items()}
print("\nPosterior standard deviations of w:")
print(pd.DataFrame({name: value.values for name, value in deviations.items()}).round(3))

OUTPUT.mkdir(exist_ok=True)
plot_marginals(posteriors, ["w"]).savefig(OUTPUT / "marginals.png")
predictions = {
    name: predict(model, each, test[0], num_samples=DRAWS) for name, each in fits.items()
}
plot_coverage(predictions, test[1]).figure.savefig(OUTPUT / "coverage.png")
