# %% [markdown]
# # Your own training loop
#
# `DirectLoss` is the reduced objective as an ordinary `nn.Module`.
# Run this with `python -m tutorials.own_loop`.

# %%
import os

import lightning
import torch
import transformers
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from models import mlp
from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, save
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
# Accelerate.

# %%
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
# Lightning and Hugging Face's `Trainer`, on a small language model whose output layer is tied to
# its embedding. On several devices, let DDP find unused parameters: the network's own copies of the
# patch get no gradient.

# %%
counting = (torch.randint(16, (200, 1)) + torch.arange(8)) % 16
rows = [{"input_ids": ids, "labels": ids} for ids in counting]


def language_loss() -> DirectLoss:
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, **sizes))
    model = lift(net.train(), "categorical", num_data=len(rows))
    return DirectLoss(model, EnsemblePatchGuide(model))


def report(name: str, path: str) -> None:
    """From the saved file alone. Guessing would give an NLL of 2.77."""
    fresh = language_loss()
    load(path, fresh.model, fresh.guide)
    scores = evaluate(fresh.model, fresh.guide, {"input_ids": counting, "labels": counting})
    print(name, "learned" if scores["nll"] < 2.5 else "did not learn", scores)


class Training(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.loss = language_loss()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)

    def on_train_end(self):
        save("output/lightning.safetensors", self.loss.model, self.loss.guide)


lightning.Trainer(max_epochs=EPOCHS, barebones=True).fit(Training(), DataLoader(rows, 8))
report("Lightning", "output/lightning.safetensors")


# %%
class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(inputs)

    def save_model(self, output_dir=None, **_):
        save(
            f"{output_dir or self.args.output_dir}/fit.safetensors",
            self.model.model,
            self.model.guide,
        )


arguments = transformers.TrainingArguments(
    "output/trainer",
    num_train_epochs=EPOCHS,
    learning_rate=2e-2,
    remove_unused_columns=False,
    dataloader_pin_memory=False,
    save_total_limit=1,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(language_loss(), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
report("Trainer", "output/trainer/fit.safetensors")
