import copy

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from pyro_empatch import evaluate, predict
from pyro_empatch.integrations.lightning import RecipeCallback
from pyro_empatch.training import DirectLoss, Recipe

from ..scenarios import classes, classifier, prices, regressor, state_of
from .runs import Module, lightning_trainer, loader

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_close(first, second):
    torch.testing.assert_close(state_of(*first), state_of(*second), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_ends_as_the_same_loop_in_plain_torch(accumulate):
    data, held, pair = classes(), classes(), classifier(torch.nn.LayerNorm)
    twin, callback = copy.deepcopy(pair), RecipeCallback(held)
    trainer = lightning_trainer(callback, max_epochs=16, accumulate_grad_batches=accumulate)
    trainer.fit(Module(*pair), loader(data))
    loss = DirectLoss(*twin)
    optimizer = torch.optim.Adam(loss.parameters(), 0.03)
    with Recipe(*twin, data, holdout=held, epochs=16) as recipe:
        for epoch in recipe:
            for number, batch in enumerate(loader(data), 4 * epoch):
                torch.manual_seed(number // accumulate)
                (loss(batch) / accumulate).backward()
                if (number + 1) % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    assert_close(pair, twin)
    assert callback.recipe.noise.sigmas == pytest.approx(recipe.noise.sigmas, rel=1e-2)


@pytest.mark.parametrize(("make", "rows"), [(classifier, classes), (regressor, prices)])
def test_resuming_ends_alike_and_the_last_checkpoint_is_the_finished_fit(make, rows, tmp_path):
    data, held, pair, resumed, loaded = rows(), rows(), make(), make(), make()
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    lightning_trainer(RecipeCallback(held), saving, max_epochs=9).fit(Module(*pair), loader(data))
    trainer = lightning_trainer(RecipeCallback(held), max_epochs=9)
    trainer.fit(Module(*resumed), loader(data), ckpt_path=tmp_path / "step=20.ckpt")
    assert_close(pair, resumed)
    Module(*loaded).load_state_dict(torch.load(tmp_path / "step=36.ckpt")["state_dict"])
    first, second = (predict(*restored, held[0]) for restored in (pair, loaded))
    torch.testing.assert_close(first.log_prob(held[1]), second.log_prob(held[1]))
    torch.testing.assert_close(first.unfamiliarity, second.unfamiliarity)


def test_a_checkpoint_from_inside_an_epoch_resumes_in_the_right_units(tmp_path):
    data, held, resumed = prices(200), prices(100), regressor(rows=200)
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=70)
    trainer = lightning_trainer(RecipeCallback(held), saving, max_steps=75)
    trainer.fit(Module(*regressor(rows=200)), loader(data))
    callback = RecipeCallback(held)
    trainer = lightning_trainer(callback, max_steps=100)
    trainer.fit(Module(*resumed), loader(data), ckpt_path=tmp_path / "step=70.ckpt")
    assert callback.recipe.clock.steps == 100 and evaluate(*resumed, prices(999))["rmse"] < 2500


def test_a_finished_run_that_is_extended_gets_a_new_recipe():
    data, pair, callback = classes(), classifier(), RecipeCallback(classes())
    (trainer := lightning_trainer(callback, max_epochs=3)).fit(
        module := Module(*pair), loader(data)
    )
    trainer.fit_loop.max_epochs = 5
    trainer.fit(module, loader(data))
    assert callback.recipe.is_finished and callback.recipe.clock.steps == 8


def test_early_stopping_still_calibrates():
    class Validated(Module):
        def validation_step(self, batch):
            self.log("nll", evaluate(self.loss.model, self.loss.guide, tuple(batch))["nll"])

    pair, callback = classifier(), RecipeCallback(classes())
    trainer = lightning_trainer(callback, EarlyStopping("nll", 10, patience=2), max_epochs=50)
    trainer.fit(Validated(*pair), loader(classes()), loader(classes()))
    assert callback.recipe.clock.steps == 12 and pair[0].likelihood.temperature != 1


def test_the_modules_own_scheduler_is_left_alone():
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    callback = RecipeCallback(None)
    lightning_trainer(callback, max_epochs=3).fit(Scheduled(*classifier()), loader(classes()))
    assert callback.recipe.lr == pytest.approx(0.03 / 4)


class Scaling(Module):
    def training_step(self, batch):
        return self.loss(batch[0] / 255, batch[1])


class ScalingOnTheDevice(Module):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 255, batch[1]


@pytest.mark.parametrize("kind", [Scaling, ScalingOnTheDevice])
def test_a_module_that_changes_its_batches_has_to_give_the_rows(kind):
    (x, y), pair = classes(), classifier()
    with pytest.raises(ValueError, match="data="):
        lightning_trainer(RecipeCallback(None), max_epochs=1).fit(kind(*pair), loader((255 * x, y)))
    callback = RecipeCallback(classes(), data=(x, y))
    lightning_trainer(callback, max_epochs=15).fit(kind(*pair), loader((255 * x, y)))
    assert evaluate(*pair, classes(500))["accuracy"] > 0.75


def test_a_run_without_an_end_or_a_direct_loss_is_refused():
    module, data = Module(*classifier()), loader(classes())
    with pytest.raises(ValueError, match="max_steps"):
        lightning_trainer(RecipeCallback(None), max_epochs=-1).fit(module, data)
    module.loss = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="holds one DirectLoss"):
        lightning_trainer(RecipeCallback(None), max_epochs=1).fit(module, data)
