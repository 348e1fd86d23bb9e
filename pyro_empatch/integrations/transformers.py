"""A fit as the model of Hugging Face's ``Trainer``, and ``Recipe`` as its callback."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._core.file import Settings
from .._core.foreign import Table, leave_out_of_ddp
from .._core.tensors import Data, json_of, json_tensor
from .._program.calling import with_targets, without_targets
from ..guide.guide import EnsemblePatchGuide
from ..network.lifted import LiftedModel
from ..network.loss import Loss
from ..prediction.draws import Draws
from ..prediction.kinds import resolve
from ..prediction.result import ClassPrediction
from ..prediction.scores import metrics_of
from ..prediction.scoring import predict_batch, score_batch, score_prediction
from ..storage.nests import decode, encode
from ..training.direct_loss import DirectLoss, idle_weights
from ..training.recipe import Recipe
from .following import Follower, RecipeOptions, Run, loader_like

__all__ = ["RecipeCallback", "TrainerModel"]

_RECIPE = "recipe."
_CONSTANT_RATES = ("constant", "constant_with_warmup")
Forward = Callable[..., dict[str, Tensor]]


class _NamedLikeTheNetwork:
    """A ``forward`` with the network's arguments, since ``Trainer`` drops every other column."""

    def __init__(self, function: Forward) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, owner: "TrainerModel | None", _: type | None = None) -> Forward:
        if owner is None:
            return self._function
        bound = partial(self._function, owner)
        vars(bound).update(__signature__=owner.signature, __name__="forward")
        return bound


class TrainerModel(nn.Module):
    """A lifted ``model`` and its ``guide``, in the form that ``transformers.Trainer`` takes.

    In training it returns ``DirectLoss``, which holds the prior, so leave ``weight_decay`` at 0. In
    evaluation it returns ``predict``'s NLL as the loss, and as the logits its log probabilities, or
    a regression's mean. Its ``state_dict`` holds the fit and the state of any recipe.
    """

    accepts_loss_kwargs = False
    _keys_to_ignore_on_save = None

    def __init__(self, model: LiftedModel, guide: EnsemblePatchGuide) -> None:
        super().__init__()
        self.loss, self.follower = DirectLoss(model, guide), Follower()
        self.loaded_recipe: Settings | None = None
        leave_out_of_ddp(self, [f"loss.{weight}" for weight in idle_weights(self.loss)])
        net = getattr(model.net, "get_base_model", lambda: model.net)()  # PEFT's wrapper.
        names = dict.fromkeys([*inspect.signature(net.forward).parameters, "labels"])
        names["sample_weight"], kind = None, inspect.Parameter.KEYWORD_ONLY
        self.signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        self.register_state_dict_post_hook(_add_recipe)
        self.register_load_state_dict_pre_hook(_take_recipe)

    @property
    def config(self) -> object:
        """The network's, if it has one."""
        return self.loss.model.net.config

    def gradient_checkpointing_enable(self, *args: object, **kwargs: object) -> None:
        """Call the network's own method of this name."""
        self.loss.model.net.gradient_checkpointing_enable(*args, **kwargs)  # type: ignore[operator]

    @_NamedLikeTheNetwork
    def forward(self, labels: Data = None, **inputs: Data) -> dict[str, Tensor]:
        batch = inputs if labels is None else {**inputs, "labels": labels}
        return {"loss": self.loss(batch)} if self.training else self._predicted(batch)

    @torch.no_grad()
    def _predicted(self, batch: Mapping[str, Data]) -> dict[str, Tensor]:
        model, labelled = self.loss.model, "labels" in batch
        draws = Draws(resolve(model, self.loss.guide))
        args = (with_targets(model) if labelled else without_targets(model, True))(batch)
        prediction, targets = predict_batch(draws, args, None)
        logits = prediction.mean
        if isinstance(prediction, ClassPrediction):
            logits = logits.logit() if prediction.is_binary else prediction.log_probs
        if targets is None:
            return {"logits": logits}
        if isinstance(head := draws.head(None), Loss):
            scores = score_batch(draws, args, None)
        else:
            scores = score_prediction(prediction, targets, head, only_density=True)
        nll = metrics_of(scores)["nll"]
        return {"loss": logits.new_tensor(nll), "logits": logits}


def _add_recipe(module: TrainerModel, state: Table, prefix: str, _: object) -> None:
    """Add the recipe's state, and make every tensor one that safetensors will write."""
    if (recipe := module.follower.state()) is not None:
        tensors: dict[str, Tensor] = {}
        tensors["state"] = json_tensor(encode(recipe, tensors))
        state.update({prefix + _RECIPE + name: tensor for name, tensor in tensors.items()})
    storages = set()
    for key in [key for key in state if key.startswith(prefix)]:
        storage = state[key].untyped_storage().data_ptr()
        state[key] = (state[key].clone() if storage in storages else state[key]).contiguous()
        storages.add(storage)


def _take_recipe(module: TrainerModel, state: Table, prefix: str, *_: object) -> None:
    module.follower.interrupt()  # The saved weights are in the targets' own units.
    keys = [key for key in state if key.startswith(prefix + _RECIPE)]
    tensors = {key.removeprefix(prefix + _RECIPE): state.pop(key).clone() for key in keys}
    module.loaded_recipe = decode(json_of(tensors["state"]), tensors) if tensors else None


class RecipeCallback(TrainerCallback):
    """Gives ``Recipe`` to a ``Trainer`` whose model is a ``TrainerModel``.

    With ``lr_scheduler_type="constant"`` or ``"constant_with_warmup"``, the rate gets the recipe's
    fall. Any other schedule is left alone. The fit is finished after the last step, or from the
    best checkpoint under ``load_best_model_at_end``.

    :param holdout: rows that are not trained on: a data set like ``train_dataset``, or a
        ``DataLoader``. With ``None``, σ stays small and nothing is calibrated.
    :param options: ``scheduler``, ``average`` and ``doubt``, as for ``Recipe``.
    """

    def __init__(self, holdout: Data, **options: Unpack[RecipeOptions]) -> None:
        self._holdout, self._options = holdout, options
        self._follower = Follower()

    @property
    def recipe(self) -> Recipe | None:
        """The ``Recipe`` of the latest run, whose ``summary`` says what it chose."""
        return self._follower.recipe

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        optimizer: Optimizer,
        train_dataloader: DataLoader,
        **_: object,
    ) -> None:
        if not isinstance(model, TrainerModel):
            raise TypeError("RecipeCallback needs Trainer(TrainerModel(model, guide), ...).")
        if args.n_gpu > 1:
            raise ValueError(
                "Trainer would copy the model to each GPU with DataParallel, which cannot draw. "
                "Start it with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES."
            )
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrapper.
            optimizer = optimizer.optimizer
        options = self._options.copy()
        if args.lr_scheduler_type in _CONSTANT_RATES and options.get("scheduler", "auto") == "auto":
            options["scheduler"] = "fall"
        per_epoch = _steps_per_epoch(train_dataloader, args) or state.max_steps
        run = Run(model.loss, optimizer, state.global_step, state.max_steps, per_epoch)
        self._follower, saved, model.loaded_recipe = model.follower, model.loaded_recipe, None
        rows = self._rows(train_dataloader, args.per_device_train_batch_size)
        self._follower.begin(run, *rows, options, saved)

    def _rows(self, loader: DataLoader, batch_size: int) -> tuple[Data, Data]:
        """The training rows and the held-out ones."""
        dataset, holdout = loader.dataset, self._holdout
        if hasattr(holdout, "select_columns") and (kept := getattr(dataset, "column_names", None)):
            holdout = holdout.select_columns(kept)
        if holdout is not None and not isinstance(holdout, DataLoader):
            holdout = loader_like(loader, holdout, batch_size)
        return loader_like(loader, dataset, batch_size, shuffle=True), holdout

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._follower.before_step()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        self._follower.after_step(state.global_step)

    def on_train_end(self, *_: object, model: TrainerModel, **__: object) -> None:
        best, model.loaded_recipe = model.loaded_recipe, None
        if best is None:
            self._follower.finish()
        else:
            self._follower.finish_from(best)


def _steps_per_epoch(loader: DataLoader, args: TrainingArguments) -> int | None:
    try:
        return math.ceil(len(loader) / args.gradient_accumulation_steps)
    except TypeError:  # A stream has no length.
        return None
