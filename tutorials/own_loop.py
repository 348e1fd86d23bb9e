# %% [markdown]
# # Your own training loop
#
# `DirectLoss` is the reduced objective as an ordinary `nn.Module`.
# Run this with `python -m tutorials.own_loop`.

# %%
import os
from importlib.util import find_spec

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from models import mlp
from pyro_empatch import EnsemblePatchGuide, evaluate, lift
from pyro_empatch.training import DirectLoss

EPOCHS = 1 if os.environ.get("SHORT") else 10
torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
train = DataLoader(TensorDataset(x[:1400].float() / 16, y[:1400]), 50, shuffle=True)
test = x[1400:] / 16, y[1400:]


def new_loss() -> DirectLoss:
    model = lift(mlp(64, 64, 10, batch_norm=True), "categorical", num_data=1400)
    return DirectLoss(model, EnsemblePatchGuide(model))


# %% [markdown]
# Plain torch. The prior is part of the loss, so the optimiser gets no weight decay.

# %%
loss = new_loss()
optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
for _ in range(EPOCHS):
    for inputs, labels in train:
        optimizer.zero_grad()
        loss(inputs, labels).backward()
        optimizer.step()
print("torch", evaluate(loss.model, loss.guide, test))

# %% [markdown]
# Accelerate, if it is installed.

# %%
if find_spec("accelerate"):
    from accelerate import Accelerator

    accelerator, loss = Accelerator(), new_loss()
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    prepared, optimizer, batches = accelerator.prepare(loss, optimizer, train)
    for _ in range(EPOCHS):
        for inputs, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(prepared(inputs, labels))
            optimizer.step()
    print("Accelerate", evaluate(loss.model, loss.guide, test))

# %% [markdown]
# Lightning, if it is installed. On several devices, use the strategy
# `"ddp_find_unused_parameters_true"`: the network's own copies of the patch get no gradient.

# %%
if find_spec("lightning"):
    import lightning

    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.loss = new_loss()

        def training_step(self, batch):
            return self.loss(*batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 3e-3)

    training = Training()
    lightning.Trainer(max_epochs=EPOCHS, barebones=True).fit(training, train)
    print("Lightning", evaluate(training.loss.model, training.loss.guide, test))
