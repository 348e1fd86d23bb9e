"""``Recipe`` as a callback of Lightning's ``Trainer``."""

import math
from collections.abc import Mapping
from typing import Unpack

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from .._core.file import Settings
from .._core.foreign import leave_out_of_ddp
from .._core.tensors import Data, Keywords, tensors_in
from ..training.direct_loss import DirectLoss, idle_weights
from ..training.recipe import Recipe
from .following import Follower, RecipeOptions, Run, loader_like

__all__ = ["RecipeCallback"]

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_CHANGED_BATCH = (
    "The DirectLoss is not given the loader's batches as they are, so the recipe cannot read its "
    "rows from that loader. Pass RecipeCallback(holdout, data=...), both as the loss takes them."
)


class RecipeCallback(Callback):
    """Gives ``Recipe`` to a ``LightningModule`` that holds a ``DirectLoss`` and one optimiser.

    The fit is finished after the last step, so the last validation and checkpoint see it. The
    recipe's state is in every checkpoint.

    :param holdout: rows that are not trained on: tensors, a ``Dataset`` or a ``DataLoader``. With
        ``None``, σ stays small and nothing is calibrated.
    :param data: the training rows. They are needed if ``training_step`` changes the batch before
        the loss gets it, or if the trainer's loader has no ``batch_size``.
    :param options: ``scheduler``, ``average`` and ``doubt``, as for ``Recipe``.
    """

    def __init__(self, holdout: Data, *, data: Data = None, **options: Unpack[RecipeOptions]):
        self._holdout, self._data, self._options = holdout, data, options
        self._follower = Follower()
        self._saved: Settings | None = None
        self._is_checked = data is not None

    @property
    def recipe(self) -> Recipe | None:
        """The ``Recipe`` of the latest run, whose ``summary`` says what it chose."""
        return self._follower.recipe

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            name, loss = _direct_loss(pl_module)
            leave_out_of_ddp(pl_module, [f"{name}.{weight}" for weight in idle_weights(loss)])
            self._saved = self._follower.state()  # A trainer that is called again goes on.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
        if not 0 <= total < math.inf:
            raise ValueError(
                "The recipe has to know how long the run is. Give the Trainer max_steps, or "
                "max_epochs and a loader that has a length."
            )
        if len(trainer.optimizers) != 1:
            raise ValueError("RecipeCallback follows one optimiser. With several, use Recipe.")
        per_epoch = math.ceil(min(batches / trainer.accumulate_grad_batches, total))
        loss, (optimizer,) = _direct_loss(pl_module)[1], trainer.optimizers
        run = Run(loss, optimizer, trainer.global_step, int(total), per_epoch)
        self._follower.begin(run, *self._rows(trainer, pl_module), self._options, self._saved)
        self._saved = None

    def _rows(self, trainer: Trainer, module: LightningModule) -> tuple[Data, Data]:
        """The training rows and the held-out ones."""
        if self._data is not None:
            return self._data, self._holdout
        loader, holdout = trainer.train_dataloader, self._holdout
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise ValueError(
                "The recipe reads some training rows, and can find them only in one DataLoader "
                "with a batch_size. Pass them as RecipeCallback(holdout, data=...)."
            )
        if any(_overrides_transfer(owner) for owner in (module, vars(trainer).get("datamodule"))):
            raise ValueError(_CHANGED_BATCH)
        size = loader.batch_size
        if isinstance(holdout, Dataset):
            holdout = loader_like(loader, holdout, size)
        if isinstance(sampler := loader.sampler, WeightedRandomSampler):  # BatchNorm trains on it.
            data = DataLoader(loader.dataset, size, sampler=sampler, collate_fn=loader.collate_fn)
            return data, holdout
        return loader_like(loader, loader.dataset, size, shuffle=True), holdout

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Data, batch_idx: int
    ) -> None:
        self._follower.before_step()
        if not self._is_checked:
            self._is_checked = True
            _require_same_batch(_direct_loss(pl_module)[1], batch)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        self._follower.after_step(trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follower.finish()

    def on_exception(self, *_: object, **__: object) -> None:
        self._follower.interrupt()

    def state_dict(self) -> Settings:
        return self._follower.state() or {}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        self._saved = dict(state_dict) or None


def _direct_loss(module: nn.Module) -> tuple[str, DirectLoss]:
    losses = [(name, m) for name, m in module.named_modules() if isinstance(m, DirectLoss)]
    if len(losses) != 1:
        raise TypeError(
            f"RecipeCallback needs a LightningModule that holds one DirectLoss, not {len(losses)}. "
            "Set self.loss = DirectLoss(model, guide), and return self.loss(batch) from "
            "training_step."
        )
    return losses[0]


def _overrides_transfer(owner: object) -> bool:
    hooks = ((getattr(type(owner), name, None), name) for name in _TRANSFER_HOOKS)
    return any(hook not in (None, getattr(LightningModule, name)) for hook, name in hooks)


def _require_same_batch(loss: DirectLoss, batch: Data) -> None:
    """Make the next call of ``loss`` raise, unless its tensors are those of ``batch``."""
    loaded = [tensor.clone() for tensor in tensors_in(batch)]

    @torch.compiler.disable
    def check(_: nn.Module, args: Data, kwargs: Keywords) -> None:
        handle.remove()
        for given in tensors_in((args, kwargs)):
            alike = (t for t in loaded if t.shape == given.shape)
            if not any(torch.allclose(given, t.to(given), 0, 0, equal_nan=True) for t in alike):
                raise ValueError(_CHANGED_BATCH)

    handle = loss.register_forward_pre_hook(check, with_kwargs=True)
