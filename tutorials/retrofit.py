# %% [markdown]
# # Retrofit: patch a network that is already trained
#
# An ImageNet ResNet-18 is fine-tuned on Fashion-MNIST as a point estimate, which leaves it
# overconfident. Three epochs on its patch, with everything else frozen, then make it an ensemble.
#
# Run it with `python -m tutorials.retrofit`. It downloads `timm/resnet18.a1_in1k` from
# huggingface.co, and reads Debian's `dataset-fashion-mnist`, or the folder in `FASHION_MNIST`.

# %%
import copy
import os
from pathlib import Path

import pandas as pd
import timm
import torch

from benchmarks.images.corruptions import corrupt
from benchmarks.images.data import FASHION_MNIST, load_splits
from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift, save
from pyro_empatch.prediction import calibrate, sample_network

torch.manual_seed(0)
torch.set_flush_denormal(True)
folder = Path(os.environ.get("FASHION_MNIST", FASHION_MNIST))
splits = load_splits("fashion-mnist", folder, num_train=3000, num_validation=1000, augment=False)
train, held_out = ((part.x / 255, part.y) for part in (splits.train, splits.validation))
test = splits.test.x[:2000] / 255, splits.test.y[:2000]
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
trained = sample_network(model, point)
table = {"point estimate": scores(model, point)}
calibrate(model, point, held_out)
table["with a temperature"] = scores(model, point)

# %% [markdown]
# The retrofit. Frozen weights outside the patch stay frozen; those inside it become sites.
# BatchNorm's running statistics move to those of the mixture, so work on a copy. The network has
# seen every training row, so other rows have to set the temperature.

# %%
model = lift(copy.deepcopy(trained).requires_grad_(False).train(), "categorical", num_data=3000)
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
