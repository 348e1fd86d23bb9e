# %% [markdown]
# # A hierarchical model, from its priors to a file of its draws
#
# Eleven American firms' yearly investment and market value from 1935 to 1954 (Grunfeld, 1958; in
# the public domain, as statsmodels ships them). Run this with `python -m tutorials.hierarchy`.

# %%
import os
from functools import partial
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from statsmodels.datasets import grunfeld

from pyro_empatch import predict, sample, to_arviz
from pyro_empatch.diagnostics import log_evidence, loo, plot_coverage

ESS = 100 if os.environ.get("SHORT") else 1600
pyro.set_rng_seed(0)
frame = grunfeld.load_pandas().data
codes, names = pd.factorize(frame["firm"])
value, investment = (
    torch.tensor(frame[name].to_numpy()).float().log() for name in ("value", "invest")
)
firm, decades = torch.tensor(codes), torch.tensor((frame["year"].to_numpy() - 1945) / 10).float()
data = firm, value - value.mean(), decades, investment

# %% [markdown]
# Each firm has its own level of log investment. In the second model it has its own trend too.
# The plate's size comes from the data, so that we can ask about a new firm later.


# %%
def model(firm, value, decades, investment=None, *, trends):
    level = pyro.sample("level", dist.Normal(4.0, 1.0))
    elasticity = pyro.sample("elasticity", dist.Normal(0.5, 0.5))
    trend = pyro.sample("trend", dist.Normal(0.0, 0.5))
    level_sd, noise = (pyro.sample(name, dist.HalfNormal(0.5)) for name in ("level_sd", "noise"))
    trend_sd = pyro.sample("trend_sd", dist.HalfNormal(0.3)) if trends else None
    with pyro.plate("firm", int(firm.max()) + 1):
        levels = pyro.sample("levels", dist.Normal(level, level_sd))
        slope = pyro.sample("trends", dist.Normal(trend, trend_sd))[firm] if trends else trend
    with pyro.plate("rows", len(firm)):
        mean = pyro.deterministic("mean", levels[firm] + elasticity * value + slope * decades, 0)
        pyro.sample("obs", dist.Normal(mean, noise), obs=investment)


models = {"one trend": partial(model, trends=False), "own trends": partial(model, trends=True)}

# %% [markdown]
# First check the priors. They should allow any plausible investment, and little else.

# %%
prior = to_arviz(models["own trends"], None, *data, prior=True, num_samples=200)
low, high = np.exp(np.quantile(prior.prior_predictive["obs"], [0.01, 0.99]))
print(f"The priors allow {low:.1f} to {high:,.0f} million dollars.")
print(f"The data lie from {frame['invest'].min():.1f} to {frame['invest'].max():,.0f}.")

# %% [markdown]
# `sample` needs no tuning, and says whether its chains have converged.

# %%
chains = {name: sample(variant, data, ess=ESS) for name, variant in models.items()}
results = {
    name: to_arviz(models[name], chains[name], *data, coords={"firm": names}) for name in models
}
print(chains["own trends"])
print(az.summary(results["own trends"], var_names=["elasticity", "trend", "trend_sd", "noise"]))

# %% [markdown]
# Then check the fit. Intervals that hold their share of the data lie on the diagonal.

# %%
predictions = {name: predict(models[name], chains[name], data[:3]) for name in models}
Path("output").mkdir(exist_ok=True)
plot_coverage(predictions, investment).figure.savefig("output/firms.png")
plt.close()

# %% [markdown]
# ArviZ can say whether the priors matter, since the export has their log density. A sensitivity
# under 0.05 is slight.

# %%
if az.__version__.startswith("0."):
    sensitivity = az.psens(results["own trends"], component="prior")
else:
    sensitivity = az.psense(results["own trends"], group="prior")
print(f"The elasticity's sensitivity to the priors is {float(sensitivity['elasticity']):.3f}.")

# %% [markdown]
# Compare the models by leave-one-out prediction, and by their evidence. `loo` refits any row that
# importance sampling cannot leave out. A firm's years are not independent, so both measures
# overstate the difference somewhat.

# %%
print(az.compare({name: loo(models[name], chains[name], data) for name in models}))
for name, variant in models.items():
    evidence = log_evidence(variant, chains[name], data)
    print(f"With {name}, the log evidence is {evidence.estimate:.2f} ± {evidence.se:.2f}.")

# %% [markdown]
# The draws' file stands for the fit from now on, also in another process. A twelfth firm's level
# and trend come from their priors, so its interval is the wider. The deterministic site gives the
# mean alone, without a year's noise.

# %%
results["own trends"].to_netcdf("output/firms.nc")
both = torch.tensor([0, 11]), torch.zeros(2), torch.zeros(2)
for site, verb in (("obs", "would invest"), ("mean", "would typically invest")):
    prediction = predict(models["own trends"], "output/firms.nc", both, site=site)
    ends = torch.stack(prediction.interval(0.9), 1).exp()
    for label, (low, high) in zip((names[0], "a new firm"), ends, strict=True):
        print(f"At an average value in 1945, {label} {verb} {low:.0f} to {high:.0f} million.")
