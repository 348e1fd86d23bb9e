import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict
from pyro_empatch.integrations.transformers import RecipeCallback, TrainerModel

from ..scenarios import classes, classifier, prices, regressor, state_of
from .runs import hub_trainer, records

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("schedule", "last"), [("constant", 0.03 / 4), ("linear", 0.03 / 20)])
def test_a_constant_rate_gets_the_fall_and_another_is_left_alone(schedule, last, tmp_path):
    pair, callback = classifier(), RecipeCallback(records(classes()))
    options = {"num_train_epochs": 5, "lr_scheduler_type": schedule}
    hub_trainer(pair, tmp_path, records(classes()), callback, **options).train()
    assert callback.recipe.lr == pytest.approx(last)
    assert len(callback.recipe.noise.sigmas) == 5 and pair[0].likelihood.temperature != 1


def test_accumulated_batches_give_their_mean_gradient(tmp_path):
    rows, pair = records(classes()), classifier(torch.nn.LayerNorm, num_components=1, gains=None)
    twin = copy.deepcopy(pair)
    options = {"optim": "sgd", "max_grad_norm": 0, "num_train_epochs": 3, "learning_rate": 0.5}
    hub_trainer(pair, tmp_path, rows, gradient_accumulation_steps=4, **options).train()
    hub_trainer(twin, tmp_path, rows, per_device_train_batch_size=40, **options).train()
    torch.testing.assert_close(state_of(*pair), state_of(*twin))


@pytest.mark.parametrize(("make", "rows"), [(classifier, classes), (regressor, prices)])
def test_the_trainer_evaluates_and_predicts_as_we_do(make, rows, tmp_path):
    pair, test = make(), rows()
    trainer = hub_trainer(pair, tmp_path, records(rows()), RecipeCallback(records(rows())))
    trainer.train()
    output, mean = trainer.predict(records(test)), predict(*pair, test[0]).mean
    assert output.metrics["test_loss"] == pytest.approx(evaluate(*pair, test)["nll"], rel=1e-4)
    logits = torch.as_tensor(output.predictions)
    torch.testing.assert_close(logits.softmax(1) if make is classifier else logits, mean)
    unlabelled = trainer.predict([{"input": x} for x in test[0]])
    assert (unlabelled.predictions == output.predictions).all()


@pytest.mark.parametrize("step", [20, 30])
@pytest.mark.parametrize(("make", "rows"), [(classifier, classes), (regressor, prices)])
def test_resuming_between_or_inside_epochs_ends_alike(make, rows, step, tmp_path, monkeypatch):
    # Transformers 4.45 cannot otherwise read back the state that it saves of NumPy's generator.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    train, held, pair, resumed = records(rows()), records(rows()), make(), make()
    options = {"num_train_epochs": 9, "save_strategy": "steps", "save_steps": 10}
    hub_trainer(pair, tmp_path, train, RecipeCallback(held), **options).train()
    trainer = hub_trainer(resumed, tmp_path / "again", train, RecipeCallback(held), **options)
    trainer.train(str(tmp_path / f"checkpoint-{step}"))
    torch.testing.assert_close(state_of(*resumed), state_of(*pair), atol=1e-4, rtol=1e-3)


def test_the_best_checkpoint_is_the_one_that_is_finished(tmp_path):
    (x, y), pair, callback = classes(), classifier(), RecipeCallback(records(classes()))
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    contrary = records((x, (y + 1) % 3))  # On these, training only does harm.
    trainer = hub_trainer(pair, tmp_path, records((x, y)), callback, evaluated=contrary, **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-4")
    best = load_file(tmp_path / "checkpoint-4" / "model.safetensors")
    assert torch.equal(pair[0].net[0].weight, best["loss.model.net.0.weight"])
    assert callback.recipe.is_finished and callback.recipe.clock.steps == 4
    assert pair[0].likelihood.temperature != best["loss.model.likelihood.temperature"]


def language_pair():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, **sizes))
    model = lift(net.train(), "categorical", num_data=100)
    return model, EnsemblePatchGuide(model)


def test_a_language_model_with_tied_weights_trains_with_checkpointed_layers_and_saves(tmp_path):
    ids, pair = (torch.randint(16, (130, 1)) + torch.arange(8)) % 16, language_pair()
    rows = [{"input_ids": row, "labels": row, "text": "unused"} for row in ids]
    options = {"num_train_epochs": 4, "gradient_checkpointing": True}
    trainer = hub_trainer(pair, tmp_path, rows[:100], RecipeCallback(rows[100:]), **options)
    trainer.train()
    trainer.save_model()
    TrainerModel(*(loaded := language_pair())).load_state_dict(
        load_file(tmp_path / "model.safetensors")
    )
    scores = evaluate(*pair, {"input_ids": ids, "labels": ids})
    assert scores["accuracy"] > 0.9
    assert evaluate(*loaded, {"input_ids": ids, "labels": ids}) == scores


def test_another_model_is_refused(tmp_path):
    trainer = hub_trainer(classifier(), tmp_path, records(classes()))
    net = language_pair()[0].net
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    other = transformers.Trainer(net, trainer.args, None, rows, callbacks=[RecipeCallback(None)])
    with pytest.raises(TypeError, match="TrainerModel"):
        other.train()
