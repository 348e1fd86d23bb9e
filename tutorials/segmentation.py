# %% [markdown]
# # Segmentation with unlabelled pixels
#
# Discs and squares on a noisy ground. Most pixels carry the label 255, "nobody looked", and stay
# out of the loss and the scores. Run this with `python -m tutorials.segmentation`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift, predict

EPOCHS, SIDE = 1 if os.environ.get("SHORT") else 12, 20
torch.manual_seed(0)


def scenes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    grid = torch.stack(torch.meshgrid(*[torch.arange(SIDE)] * 2, indexing="ij"))
    disc, square = grid - torch.randint(3, SIDE - 3, (2, count, 2, 1, 1))
    labels = torch.where(square.abs().amax(1) <= 3, 2, (disc.square().sum(1) <= 8).long())
    return (labels > 0)[:, None] + 0.3 * torch.randn(count, 1, SIDE, SIDE), labels


(x, y), (x_test, y_test) = scenes(600), scenes(100)
y[torch.rand(y.shape) < 0.9] = 255

# %%
layers: list[nn.Module] = []
for inputs, reach in ((1, 1), (12, 1), (12, 2), (12, 2)):
    layers += [
        nn.Conv2d(inputs, 12, 3, padding=reach, dilation=reach),
        nn.BatchNorm2d(12),
        nn.ReLU(),
    ]
model = lift(
    nn.Sequential(*layers, nn.Conv2d(12, 3, 1)), "categorical", num_data=600, ignore_index=255
)
guide = EnsemblePatchGuide(model)
fit(model, guide, (x, y), epochs=EPOCHS, lr=0.02, batch_size=32)
print("For each pixel:", evaluate(model, guide, (x_test, y_test)))

# %% [markdown]
# Every pixel has its own uncertainty.

# %%
prediction = predict(model, guide, x_test[:4])
rows = {
    "Image": x_test[:4, 0],
    "Class": prediction.mean.argmax(1),
    "Entropy": prediction.uncertainty,
}
figure, axes = plt.subplots(3, 4, figsize=(7, 5.5), layout="constrained")
for own, (title, images) in zip(axes, rows.items(), strict=True):
    own[0].set_ylabel(title)
    for ax, image in zip(own, images, strict=True):
        ax.imshow(image)
        ax.set(xticks=[], yticks=[])
Path("output").mkdir(exist_ok=True)
figure.savefig("output/segmentation.png")
