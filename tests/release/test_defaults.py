"""What 9884617 saved of its default fits, and of a posterior guide."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pyro_empatch import export, fit, load, predict

from . import cases, defaults

FOLDER = Path(__file__).with_name("version-2")
EXPECTED = json.loads((FOLDER / "defaults.json").read_text())


@pytest.mark.parametrize("name", [*defaults.FILES, "default-finished", "default-centred-finished"])
def test_a_file_opens_and_predicts_as_it_did(name):
    kind = name.removesuffix("-finished")
    pair = defaults.FILES[kind][0]()
    load(FOLDER / f"{name}.safetensors", *pair)
    torch.testing.assert_close(cases.predicted(*pair), torch.tensor(EXPECTED[kind]))


@pytest.mark.parametrize("name", ["default", "default-centred"])
def test_a_finished_checkpoint_is_just_loaded(name, tmp_path):
    build, y = defaults.FILES[name]
    history = defaults.run(
        pair := build(), y, shutil.copy(FOLDER / f"{name}-finished.safetensors", tmp_path)
    )
    assert len(history) == 6
    torch.testing.assert_close(cases.predicted(*pair), torch.tensor(EXPECTED[name]))


@pytest.mark.parametrize("name", ["default", "default-centred"])
def test_an_unfinished_one_goes_on_under_the_new_recipe(name, tmp_path):
    (build, y), path = (
        defaults.FILES[name],
        shutil.copy(FOLDER / f"{name}-halfway.safetensors", tmp_path),
    )
    with pytest.warns(UserWarning, match="from epoch 4 under the new recipe"):
        history = defaults.run(pair := build(), y, path)
    assert len(history) == len(history.to_frame()) == 6 and history.held_out == 60
    assert history.nll[-1] < history.nll[2] and pair[1].sigma > 1e-3
    assert not pair[1].mean()["3._in_gain"].abs().max() > 1e-6
    load(path, *(again := build()))
    torch.testing.assert_close(cases.predicted(*again), cases.predicted(*pair))


def test_a_file_with_low_rank_factors_still_predicts_exports_and_trains():
    load(FOLDER / "low-rank.safetensors", *(pair := defaults.low_rank()))
    torch.testing.assert_close(cases.predicted(*pair), torch.tensor(EXPECTED["low-rank"]))
    torch.testing.assert_close(export(*pair)(cases.X)[0], predict(*pair, cases.X).mean)
    history = fit(*pair, (defaults.X, defaults.LABELS), epochs=4, progress=False)
    assert history.nll[-1] < history.nll[0]
