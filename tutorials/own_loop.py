# %% [markdown]
# # Your own training loop
#
# `DirectLoss` is the reduced objective as an ordinary `nn.Module`, and a `Recipe` gives any
# loop the rest of what `fit` does.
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
from pyro_empatch.integrations import lightning as in_lightning
from pyro_empatch.integrations import transformers as in_transformers
from pyro_empatch.training import DirectLoss, Recipe

EPOCHS = 1 if os.environ.get("SHORT") else 10
torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
train = DataLoader(TensorDataset(x[:1400].float() / 16, y[:1400]), 50, shuffle=True)
held, test = (x[1400:1500] / 16, y[1400:1500]), (x[1500:] / 16, y[1500:])


def new_loss() -> DirectLoss:
    model = lift(mlp(64, 64, 10, batch_norm=True), "categorical", num_data=1400)
    return DirectLoss(model, EnsemblePatchGuide(model))


# %% [markdown]
# Plain torch. The prior is part of the loss, so the optimiser gets no weight decay.

# %%
loss = new_loss()
optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
with Recipe(loss.model, loss.guide, train, holdout=held, epochs=EPOCHS) as recipe:
    for _ in recipe:
        for inputs, labels in train:
            optimizer.zero_grad()
            loss(inputs, labels).backward()
            optimizer.step()
print("torch", recipe.summary, evaluate(loss.model, loss.guide, test))

# %% [markdown]
# Accelerate.

# %%
accelerator, loss = Accelerator(), new_loss()
optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
prepared, optimizer, batches = accelerator.prepare(loss, optimizer, train)
with Recipe(loss.model, loss.guide, train, holdout=held, epochs=EPOCHS) as recipe:
    for _ in recipe:
        for inputs, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(prepared(inputs, labels))
            optimizer.step()
print("Accelerate", evaluate(loss.model, loss.guide, test))

# %% [markdown]
# Lightning and Hugging Face's `Trainer`, on a small language model whose output layer is tied to
# its embedding. Each takes the recipe as a callback.

# %%
counting = (torch.randint(16, (240, 1)) + torch.arange(8)) % 16
rows = [{"input_ids": ids, "labels": ids} for ids in counting]
rows, held_rows = rows[:200], DataLoader(rows[200:], 8)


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


module, callback = Training(), in_lightning.RecipeCallback(held_rows)
trainer = lightning.Trainer(max_epochs=EPOCHS, barebones=True, callbacks=[callback])
trainer.fit(module, DataLoader(rows, 8))
save("output/lightning.safetensors", module.loss.model, module.loss.guide)
report("Lightning", "output/lightning.safetensors")

# %%
arguments = transformers.TrainingArguments(
    "output/trainer",
    num_train_epochs=EPOCHS,
    learning_rate=2e-2,
    lr_scheduler_type="constant",
    dataloader_pin_memory=False,
    save_total_limit=1,
    disable_tqdm=True,
    report_to="none",
)
loss = language_loss()
trainer = transformers.Trainer(
    in_transformers.TrainerModel(loss.model, loss.guide),
    arguments,
    train_dataset=rows,
    callbacks=[in_transformers.RecipeCallback(held_rows)],
)
trainer.train()
save("output/trainer/fit.safetensors", loss.model, loss.guide)
report("Trainer", "output/trainer/fit.safetensors")
