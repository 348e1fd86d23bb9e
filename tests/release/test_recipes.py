"""What c67937b saved of its recipe's fits, its retrofits and its checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pyro_empatch import load

from . import recipes

FOLDER = Path(__file__).with_name("version-3")
EXPECTED = json.loads((FOLDER / "recipes.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:This unfamiliarity ranks inputs among rows")


def assert_predicts_as_it_did(pair, name):
    expected = torch.tensor(EXPECTED[name])
    torch.testing.assert_close(recipes.predicted(*pair), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", recipes.BUILDERS)
def test_a_file_opens_and_predicts_as_it_did(name):
    load(FOLDER / f"{name}.safetensors", *(pair := recipes.BUILDERS[name]()))
    assert_predicts_as_it_did(pair, name)


@pytest.mark.parametrize("name", recipes.RUNS)
def test_a_finished_checkpoint_is_just_loaded(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}-finished.safetensors", tmp_path)
    history = recipes.run(name, pair := recipes.BUILDERS[name](), path)
    assert history.nll == EXPECTED[f"{name} history"] and history.summary
    assert_predicts_as_it_did(pair, name)


@pytest.mark.parametrize("name", recipes.RUNS)
def test_an_unfinished_one_goes_on_as_its_run_did(name, tmp_path):
    path, epochs = shutil.copy(FOLDER / f"{name}-halfway.safetensors", tmp_path), []
    callbacks = [lambda epoch: epochs.append(epoch.number)]
    history = recipes.run(name, recipes.BUILDERS[name](), path, callbacks=callbacks)
    then = EXPECTED[f"{name} history"]
    assert epochs == [3, 4, 5] and history.nll[:3] == then[:3] and len(history.spread) == 6
    assert history.nll[3:] == pytest.approx(then[3:], abs=0.03)
