"""The recipe in other loops than ``fit``: on the same rows, with the same rate and epochs."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from torch.utils.data import DataLoader, TensorDataset, default_collate

from pyro_empatch import EnsemblePatchGuide, evaluate, lift
from pyro_empatch.network import LiftedModel
from pyro_empatch.training import DirectLoss, Recipe

from .images import Rows
from .methods import Scores, split_as_fit_does, training_data
from .tasks import Setting, Task

Loop = Callable[[LiftedModel, EnsemblePatchGuide, Task, Setting], None]


def _loader(task: Task, setting: Setting, rows: Rows) -> DataLoader:
    data = training_data(task, rows, setting.batch_size)
    if isinstance(data, DataLoader):
        return data
    return DataLoader(TensorDataset(*rows), setting.batch_size, shuffle=True)


def stock_svi(model: LiftedModel, guide: EnsemblePatchGuide, task: Task, setting: Setting) -> None:
    pyro.clear_param_store()
    rows, held = split_as_fit_does(task.train)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": setting.lr}), Trace_ELBO())
    data = training_data(task, rows, setting.batch_size)
    with Recipe(model, guide, data, holdout=held, epochs=setting.epochs) as recipe:
        for _ in recipe:
            for x, y in recipe.batches():
                svi.step(x, y)


def in_lightning(
    model: LiftedModel, guide: EnsemblePatchGuide, task: Task, setting: Setting
) -> None:
    import lightning

    from pyro_empatch.integrations.lightning import RecipeCallback

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.loss = DirectLoss(model, guide)

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.loss(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), setting.lr, fused=True)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    rows, held = split_as_fit_does(task.train)
    callbacks: list[Any] = [RecipeCallback(held)]
    trainer = lightning.Trainer(max_epochs=setting.epochs, barebones=True, callbacks=callbacks)
    trainer.fit(Module(), _loader(task, setting, rows))


def in_trainer(
    schedule: str, model: LiftedModel, guide: EnsemblePatchGuide, task: Task, setting: Setting
) -> None:
    """Train with ``Trainer``'s defaults, which clip the gradient, on the given schedule."""
    import transformers

    from pyro_empatch.integrations.transformers import RecipeCallback, TrainerModel

    def collate(items: list[Any]) -> dict[str, torch.Tensor]:
        x, y = default_collate(items)
        return {"input": x if task.augment is None else task.augment(x), "labels": y}

    rows, held = split_as_fit_does(task.train)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=setting.epochs,
            learning_rate=setting.lr,
            lr_scheduler_type=schedule,
            per_device_train_batch_size=setting.batch_size,
            seed=int(torch.randint(2**31, ())),
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(
            TrainerModel(model, guide),
            arguments,
            collate,
            TensorDataset(*rows),
            callbacks=[RecipeCallback(DataLoader(TensorDataset(*held), setting.batch_size))],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


LOOPS: dict[str, Loop] = {
    "SVI": stock_svi,
    "Lightning": in_lightning,
    "Trainer": partial(in_trainer, "constant"),
    "Trainer, linear": partial(in_trainer, "linear"),
}


def scores(loop: Loop, task: Task, setting: Setting) -> Scores:
    rows, _ = split_as_fit_does(task.train)
    model = lift(task.build(), task.likelihood, num_data=len(rows[1]))
    guide = EnsemblePatchGuide(model)
    with warnings.catch_warnings(action="ignore"):  # Advice on workers and pinned memory.
        loop(model, guide, task, setting)
    return {"test": evaluate(model, guide, task.test)}
