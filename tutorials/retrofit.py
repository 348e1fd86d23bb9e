# %% [markdown]
# # A Laplace approximation for a network that is already trained
#
# One call gives a trained network bands that widen away from its data, and a score for inputs
# that are unlike them. It needs no epochs, rate or prior, and changes no weight.
#
# Run it with `python -m tutorials.retrofit`.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from pyro_empatch import EnsemblePatchGuide, evaluate, export, lift, load, predict, retrofit, save

torch.manual_seed(0)
Path("output").mkdir(exist_ok=True)


def train(net, loss, x, y, steps):
    """Plain torch, standing in for however you trained your network."""
    optimizer = torch.optim.Adam(net.parameters(), 0.01, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


# %% [markdown]
# ## A curve
#
# The data lie in two clusters. Between and beyond them the network guesses, and cannot say so.


# %%
def curve(x):
    return (2 * x).sin() + 0.3 * x


x = torch.cat([-1 - torch.rand(50, 1), 1 + torch.rand(50, 1)])
y = curve(x) + 0.1 * torch.randn(100, 1)
net = nn.Sequential(nn.Linear(1, 50), nn.GELU(), nn.Linear(50, 50), nn.GELU(), nn.Linear(50, 1))
train(net, functional.mse_loss, x, y, 1000)

model, guide = retrofit(net, "normal", (x, y))
grid = torch.linspace(-3.2, 3.2, 300)[:, None]
prediction = predict(model, guide, grid)

figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
axes.fill_between(grid[:, 0], *prediction.interval(0.9), alpha=0.25, lw=0, label="90% band")
axes.plot(grid, prediction.mean, label="the trained network")
axes.plot(grid, curve(grid), "k--", lw=1, label="the truth")
axes.plot(x, y, "k.", ms=3, label="the data")
axes.set(xlim=(-3.2, 3.2), ylim=(-4, 4))
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig("output/band.png", dpi=100)

# %% [markdown]
# ## A classifier
#
# This one knows the digits 0 to 6. Rows that it was not trained on set its temperature, and say
# what is familiar: 5% of such rows have an `unfamiliarity` above 0.95.

# %%
images, digits = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(digits))
images, digits = images[order].float() / 16, digits[order]
x, y, strangers = images[digits < 7], digits[digits < 7], images[digits >= 7]
rows, held_out, test = (x[:600], y[:600]), (x[600:900], y[600:900]), (x[900:], y[900:])


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 7))


net = train(network(), functional.cross_entropy, *rows, 200)
model, guide = retrofit(net, "categorical", rows, holdout=held_out)
print(evaluate(model, guide, test))
for name, inputs in (("known digits", test[0]), ("sevens, eights and nines", strangers)):
    flagged = predict(model, guide, inputs).unfamiliarity > 0.95
    print(f"Flagged {flagged.float().mean():.0%} of {name}")

# %% [markdown]
# ## Keeping and serving it
#
# The file opens in any pair that is built on the same network, without data. The exported module
# is plain torch.

# %%
save("output/retrofit.safetensors", model, guide)
fresh = lift(network(), "categorical", num_data=600)
load("output/retrofit.safetensors", fresh, fresh_guide := EnsemblePatchGuide(fresh))
served = export(fresh, fresh_guide, unfamiliarity=True)
probabilities, uncertainty, disagreement, unfamiliarity = served(strangers[:3])
print(unfamiliarity)
