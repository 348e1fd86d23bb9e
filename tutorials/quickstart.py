# %% [markdown]
# # Quickstart
#
# One BatchNorm network on scikit-learn's 8 × 8 handwritten digits, trained by stock `SVI`
# under three guides.
# Run it with `make demo`, or `python -m tutorials.quickstart`.

# %%
import os
import time
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict, to_arviz
from pyro_empatch.diagnostics import plot_reliability
from pyro_empatch.network import init_to_network
from pyro_empatch.training import Recipe

LENGTHS, SEEDS, TEST_ROWS = ((1, 2), 2, 100) if os.environ.get("SHORT") else ((60, 180), 5, None)
OUTPUT = Path("output")

images, labels = load_digits(return_X_y=True)
images = images.reshape(-1, 1, 8, 8) / 16
x, x_test, y, y_test = train_test_split(
    images, labels, train_size=400, test_size=TEST_ROWS, random_state=0, stratify=labels
)
parts = train_test_split(x, y, train_size=200, random_state=0, stratify=y)
x, x_held, y, y_held = map(torch.tensor, parts)


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 64), nn.BatchNorm1d(64), nn.ReLU()),
        nn.Linear(64, 10),
    )


# %% [markdown]
# Each guide gets a network of its own, since the weights outside the patch train in place.
# `AutoNormal` covers every weight, and starts from the network's weights rather than from zero.
#
# All three train on 200 images inside a `Recipe`, which gives each a temperature from the same 200
# others. The two baselines get the cosine schedule with which they are usually trained. The methods
# peak at different lengths of training, so each is run for two. That takes a few minutes.


# %%
def train(model, guide, epochs: int) -> Recipe:
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    with Recipe(model, guide, (x, y), holdout=(x_held, y_held), epochs=epochs) as recipe:
        for _ in recipe:
            for batch in torch.randperm(len(x)).split(50):
                svi.step(x[batch], y[batch])
    return recipe


auto_normal = partial(AutoNormal, init_loc_fn=init_to_network, init_scale=1e-3)
METHODS = {
    "Point estimate": ("patch", EnsemblePatchGuide.map),
    "AutoNormal": ("all", auto_normal),
    "EnsemblePatchGuide": ("patch", EnsemblePatchGuide),
}
rows, predictions = [], {}
for epochs, seed in product(LENGTHS, range(SEEDS)):
    for name, (sites, make_guide) in METHODS.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(seed)
        model = lift(network(), "categorical", num_data=len(x), sites=sites)
        guide = make_guide(model)
        start = time.perf_counter()
        recipe = train(model, guide, epochs)
        seconds = time.perf_counter() - start
        scores = evaluate(model, guide, (x_test, y_test))
        points = [p for n, p in model.net.named_parameters() if n not in model.site_names]
        count = sum(p.numel() for p in [*points, *guide.parameters()])
        costs = {"parameters": count, "seconds": seconds}
        rows.append({"epochs": epochs, "method": name, **scores, **costs})
        predictions[name] = predict(model, guide, x_test)

print(guide.summary(), recipe.summary, sep="\n", end="\n\n")
runs = pd.DataFrame(rows).groupby(["epochs", "method"], sort=False)
scores = ["accuracy", "nll", "ece"]
table = runs[scores].mean().map("{:.3f}".format) + runs[scores].sem().map(" ± {:.3f}".format)
table["parameters"] = runs["parameters"].first()
table["seconds"] = runs["seconds"].median().round(1)
print(f"Mean ± standard error over {SEEDS} seeds, with the same rows, rate and epochs:")
print(table.to_string())

# %% [markdown]
# A reliability diagram, and the last fit's draws as a file that ArviZ opens.

# %%
OUTPUT.mkdir(exist_ok=True)
plot_reliability(predictions, y_test, bins=8).figure.savefig(OUTPUT / "reliability.png", dpi=110)
data = to_arviz(model, guide, x_test, y_test, num_samples=200)
data.to_netcdf(OUTPUT / "digits.nc")
print(f"\nWrote {OUTPUT / 'reliability.png'} and {OUTPUT / 'digits.nc'}")
