# %% [markdown]
# # Checking a fit in ArviZ
#
# A small regression network, its predictive checks, and what not to read into ArviZ's numbers.
# Run it with `python -m tutorials.check_in_arviz`, under ArviZ 0.23 or 1.x.

# %%
import os
import warnings
from pathlib import Path

import arviz as az
import torch
from sklearn.datasets import load_diabetes

from models import mlp
from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift, to_arviz
from pyro_empatch.prediction import calibrate

EPOCHS, DRAWS = (3, 40) if os.environ.get("SHORT") else (200, 200)
OUTPUT = Path("output")
torch.manual_seed(0)

diabetes = load_diabetes()
x, y = torch.tensor(diabetes.data).float(), torch.tensor(diabetes.target).float()
x, y = (x - x[:280].mean(0)) / x[:280].std(0), (y - y[:280].mean()) / y[:280].std()
train, held_out, test = (x[:280], y[:280]), (x[280:350], y[280:350]), (x[350:], y[350:])

model = lift(mlp(10, 20, 1, input_gain=True), "normal", num_data=280, prior_scale=0.3)
guide = EnsemblePatchGuide(model, 10, coupling="joint", gains=None, per_example=True)
fit(model, guide, train, epochs=EPOCHS, bootstrap=True)

# %% [markdown]
# Noise that is fitted on the training rows comes out too small. Held-out rows correct it.

# %%
print("before", evaluate(model, guide, test))
print("factor", calibrate(model, guide, held_out))
print("after ", evaluate(model, guide, test))

# %% [markdown]
# Export on the test rows. Ten components are ten distinct networks however often they are drawn,
# so `to_arviz` warns that `az.loo` would mean nothing.

# %%
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    data = to_arviz(
        model,
        guide,
        *test,
        num_samples=DRAWS,
        prior=True,
        dims={"1.weight": ["feature"], "x": ["data", "feature"]},
        coords={"feature": diabetes.feature_names},
    )
print(*(warning.message for warning in caught if warning.category is UserWarning), sep="\n")

# %% [markdown]
# The input gains, by feature. `kind="stats"` leaves out R-hat and the effective sample size:
# components are not chains, and independent draws from ten points look perfectly mixed.

# %%
print(az.summary(data, var_names=["1.weight"], kind="stats"))

# %% [markdown]
# The posterior predictive check, and a file to come back to.

# %%
OUTPUT.mkdir(exist_ok=True)
if int(az.__version__.partition(".")[0]) >= 1:
    az.plot_ppc_dist(data, num_samples=30, backend="matplotlib").savefig(OUTPUT / "ppc.png")
else:
    az.plot_ppc(data, num_pp_samples=30).figure.savefig(OUTPUT / "ppc.png")
data.to_netcdf(OUTPUT / "diabetes.nc")
print(az.from_netcdf(OUTPUT / "diabetes.nc").posterior_predictive)
