# %% [markdown]
# # Retrofit: patch a network that is already trained
#
# An ImageNet ResNet-18 is fine-tuned on Fashion-MNIST as a point estimate, which leaves it
# overconfident. Three epochs on its patch, with everything else frozen, then make it an ensemble.
#
# Run it with `python -m tutorials.retrofit`. It downloads `timm/resnet18.a1_in1k` from
# huggingface.co, and reads Debian's `dataset-fashion-mnist`, or the folder in `FASHION_MNIST`.

# %%
import os
from pathlib import Path

import pandas as pd
import timm
import torch

from benchmarks.deep.corruptions import corrupt
from benchmarks.deep.images import FASHION_MNIST, fashion_mnist
from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift, save
from pyro_empatch.prediction import calibrate

torch.manual_seed(0)
torch.set_flush_denormal(True)
folder = Path(os.environ.get("FASHION_MNIST", FASHION_MNIST))
(x, y), (x_test, y_test) = fashion_mnist(folder)
train, held_out = (x[:3000], y[:3000]), (x[-1000:], y[-1000:])
test = x_test[:2000], y_test[:2000]
noisy = corrupt(test[0][:500], "gaussian_noise", 2), test[1][:500]


def scores(model, guide):
    clean = evaluate(model, guide, test)
    return clean | {"noisy nll": evaluate(model, guide, noisy)["nll"]}


# %% [markdown]
# The point estimate, standing in for a network that you have trained already, and the usual
# remedy of a fitted temperature.

# %%
net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1)
model = lift(net, "categorical", num_data=3000)
point = EnsemblePatchGuide.map(model)
fit(model, point, train, epochs=6, lr=2e-3, batch_size=64)
table = {"point estimate": scores(model, point)}
calibrate(model, point, held_out)
table["with a temperature"] = scores(model, point)

# %% [markdown]
# The retrofit. A frozen network stays exactly as it is, and the guide learns copies of its patch.
# The network has seen every training row, so other rows have to set the temperature.

# %%
model = lift(net.requires_grad_(False), "categorical", num_data=3000)
guide = EnsemblePatchGuide(model)
fit(model, guide, train, epochs=3, holdout=held_out)
table["retrofit"] = scores(model, guide)
print(pd.DataFrame(table).T.round(3))

# %% [markdown]
# The patch is a small file, tied to its backbone by a fingerprint.

# %%
path = Path("output/resnet18-patch.safetensors")
save(path, model, guide, patch_only=True)
print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
