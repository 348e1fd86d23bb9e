"""The two promises, against what the code of each release recorded."""

import contextlib
import functools
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from pyro_empatch import load

from ..scenarios import ROOT
from . import cases
from .record import parameters

pytestmark = pytest.mark.parametrize(
    "release",
    [Path(__file__).with_name(name) for name in ("016743c", "version-2", "version-3")],
    ids=lambda path: path.name,
)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


@pytest.mark.parametrize("name", cases.FILES)
def test_a_file_opens_and_predicts_as_it_did(release, name):
    pair = cases.FILES[name][0]()
    load(release / f"{name}.safetensors", *pair)
    torch.testing.assert_close(
        cases.predicted(*pair), torch.tensor(recorded(release, "expected")[name])
    )


def test_a_checkpoint_goes_on_and_says_so_if_the_recipe_is_new(release, tmp_path):
    path = shutil.copy(release / "checkpoint.safetensors", tmp_path)
    pair, epochs, then = cases.resumable(), [], recorded(release, "expected")["history"]
    warned = pytest.warns(UserWarning, match="from epoch 4 under the new recipe")
    with contextlib.nullcontext() if release.name == "version-3" else warned:
        history = cases.run(pair, path, callbacks=[lambda epoch: epochs.append(epoch.number)])
    assert epochs == [3, 4, 5] and history.nll[:3] == pytest.approx(then[:3], rel=1e-4)
    assert history.nll[-1] < then[-1] + 0.1
    assert bool(history.folds) == (release.name == "version-3")


def test_what_the_docs_showed_is_still_accepted_or_has_an_upgrade_step(release):
    for key, then in recorded(release, "interface").items():
        module, _, path = key.partition(":")
        item = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        if then is None:
            continue
        now = parameters(item)
        kinds, optional = ({parameter[0]: parameter[i] for parameter in now} for i in (1, 2))
        for position, (name, kind, had_default) in enumerate(then):
            if name not in kinds and f"{name}=" in (ROOT / "CHANGELOG.md").read_text():
                continue
            assert kinds.get(name) == kind and optional[name] >= had_default, (key, name)
            assert kind != "POSITIONAL_OR_KEYWORD" or now[position][0] == name, (key, name)
        assert all(
            optional[name] for name in kinds.keys() - {parameter[0] for parameter in then}
        ), key
