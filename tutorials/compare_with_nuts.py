# %% [markdown]
# # A posterior beside `AutoNormal` and NUTS
#
# A linear regression on scikit-learn's diabetes data, as it ships them. The predictors
# are correlated. Run it with `python -m tutorials.compare_with_nuts`.

# %%
import os
import time
import warnings
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoNormal, init_to_value
from sklearn.datasets import load_diabetes

from pyro_empatch import EnsemblePatchGuide, fit, predict, to_arviz
from pyro_empatch.diagnostics import compare, diagnose, plot_coverage, plot_marginals

STEPS, DRAWS = (40, 6) if os.environ.get("SHORT") else (3000, 500)
OUTPUT = Path("output")
pyro.set_rng_seed(0)

diabetes = load_diabetes()
x, y = torch.tensor(diabetes.data).float(), torch.tensor(diabetes.target).float()
train, test = (x[:340], y[:340]), (x[340:], y[340:])


def model(x, y=None):
    level = pyro.sample("level", dist.Normal(0.0, 300.0))
    with pyro.plate("feature", x.shape[1]):
        w = pyro.sample("w", dist.Normal(0.0, 1000.0))
    noise = pyro.sample("noise", dist.HalfNormal(100.0))
    with pyro.plate("data", len(x)):
        return pyro.sample("obs", dist.Normal(level + x @ w, noise), obs=y)


# %% [markdown]
# The posterior guide needs no rate, no number of steps and no standardised data. `diagnose` holds
# its draws against the model's density, and says whether to trust them.

# %%
ours, start = EnsemblePatchGuide.posterior(model), time.perf_counter()
fit(model, ours, train)
seconds = {"posterior": time.perf_counter() - start}
print(diagnose(model, ours, train))

# %% [markdown]
# The rivals. The coefficients are in the hundreds, too far for Adam to travel, so `AutoNormal` is
# given our medians as its start.

# %%
normal = AutoNormal(model, init_loc_fn=init_to_value(values=ours.median()))
start = time.perf_counter()
fit(model, normal, train, epochs=STEPS, lr=0.3, progress=False)
seconds["AutoNormal"], start = time.perf_counter() - start, time.perf_counter()
mcmc = MCMC(NUTS(model, max_tree_depth=7), DRAWS)
mcmc.run(*train)
seconds["NUTS"] = time.perf_counter() - start
fits = {"posterior": ours, "AutoNormal": normal, "NUTS": mcmc}
print("Seconds:", {name: round(taken, 1) for name, taken in seconds.items()})

# %% [markdown]
# With 340 rows for 10 coefficients, held-out predictions hardly tell the fits apart: read each
# difference beside its standard error, `dse`. The coefficients do tell them apart. `AutoNormal`
# ignores correlations, which makes it far too sure about the correlated ones, s1 to s5.

# %%
print(compare(fits, test).round(3).to_string())
print(compare({"posterior": ours, "AutoNormal": normal}, train, by="shift").round(2).to_string())
options = {"log_likelihood": False, "coords": {"feature": diabetes.feature_names}}
posteriors = {
    name: to_arviz(model, source, *train, num_samples=DRAWS, **options)
    for name, source in fits.items()
}
deviations = {name: data.posterior["w"].std(("chain", "draw")) for name, data in posteriors.items()}
print("\nPosterior standard deviations of w:")
print(pd.DataFrame({name: value.to_series() for name, value in deviations.items()}).round())

OUTPUT.mkdir(exist_ok=True)
plot_marginals(posteriors, ["w"]).savefig(OUTPUT / "marginals.png")
predictions = {
    name: predict(model, source, test[0], num_samples=DRAWS) for name, source in fits.items()
}
plot_coverage(predictions, test[1]).figure.savefig(OUTPUT / "coverage.png")

# %% [markdown]
# With `sigma=`, the constructor gives the guide for networks, whose scale is fixed.
# On a model with one mode its components all end at that mode,
# and it says so wherever its spread is read.

# %%
plain = EnsemblePatchGuide(model, sigma=1e-6, init_loc_fn=init_to_value(values=ours.median()))
fit(model, plain, train, epochs=STEPS // 3, lr=0.3, progress=False)
with warnings.catch_warnings(action="ignore"):
    print(diagnose(model, plain, train))
