"""Runs that the tests share. Under ``torchrun``: python -m tests.integrations.runs KIND FOLDER."""

import os
import sys
from pathlib import Path

import lightning
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from pyro_empatch import predict
from pyro_empatch.integrations import lightning as in_lightning
from pyro_empatch.integrations import transformers as in_transformers
from pyro_empatch.training import DirectLoss, Recipe

from ..scenarios import classes, classifier, state_of


class Module(lightning.LightningModule):
    """Its draws depend on the step alone, so that a resumed run repeats them."""

    def __init__(self, model, guide):
        super().__init__()
        self.loss = DirectLoss(model, guide)

    def training_step(self, batch):
        torch.manual_seed(self.global_step + 1000 * self.global_rank)
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def lightning_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(c, lightning.pytorch.callbacks.ModelCheckpoint) for c in callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet | options
    )


def loader(data, size=10):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), size)


def records(data):
    return [{"input": x, "labels": y, "note": "unused"} for x, y in zip(*data, strict=True)]


def hub_trainer(pair, folder, rows, *callbacks, evaluated=None, **options):
    usual = {"learning_rate": 0.03, "lr_scheduler_type": "constant", "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 10, "disable_tqdm": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, **usual | options)
    return transformers.Trainer(
        in_transformers.TrainerModel(*pair),
        arguments,
        train_dataset=rows,
        eval_dataset=evaluated,
        callbacks=list(callbacks),
    )


def own_loop(pair, data, held, folder):
    torch.distributed.init_process_group("gloo")
    loss = DistributedDataParallel(DirectLoss(*pair))
    optimizer = torch.optim.Adam(loss.parameters(), 0.03)
    torch.manual_seed(torch.distributed.get_rank())
    with Recipe(*pair, data, holdout=held, epochs=12, batch_size=10) as recipe:
        for _ in recipe:
            for batch in recipe.batches():
                optimizer.zero_grad()
                loss(*batch).backward()
                optimizer.step()
    return recipe


def with_lightning(pair, data, held, folder):
    callback = in_lightning.RecipeCallback(held)
    trainer = lightning_trainer(callback, max_epochs=12, devices=2, strategy="ddp")
    trainer.fit(Module(*pair), loader(data))
    return callback.recipe


def with_trainer(pair, data, held, folder):
    callback = in_transformers.RecipeCallback(records(held))
    hub_trainer(pair, folder, records(data), callback, num_train_epochs=12).train()
    return callback.recipe


if __name__ == "__main__":
    torch.manual_seed(0)
    pair, data, held, folder = classifier(rows=80), classes(80), classes(60), Path(sys.argv[2])
    recipe = globals()[sys.argv[1]](pair, data, held, folder)
    accuracy = (predict(*pair, held[0]).mean.argmax(1) == held[1]).float().mean()
    torch.save((state_of(*pair), recipe.clock.steps, accuracy), folder / os.environ["RANK"])
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
