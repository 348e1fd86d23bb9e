"""What 9884617 saved of its default fits, and of a posterior guide."""

import json
from pathlib import Path

import pytest
import torch

from pyro_empatch import load

from . import cases, defaults

FOLDER = Path(__file__).with_name("version-2")
EXPECTED = json.loads((FOLDER / "defaults.json").read_text())


@pytest.mark.parametrize("name", [*defaults.FILES, "default-finished", "default-centred-finished"])
def test_a_file_opens_and_predicts_as_it_did(name):
    kind = name.removesuffix("-finished")
    pair = defaults.FILES[kind][0]()
    load(FOLDER / f"{name}.safetensors", *pair)
    torch.testing.assert_close(cases.predicted(*pair), torch.tensor(EXPECTED[kind]))
