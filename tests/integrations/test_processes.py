"""``Recipe`` under DDP, with two real processes."""

import pytest
import torch

from ..scenarios import assert_same, torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["own_loop", "with_lightning", "with_trainer"])
def test_two_processes_end_with_one_calibrated_fit(kind, tmp_path):
    torchrun("tests.integrations.runs", kind, tmp_path)
    (state, steps, accuracy), second = (torch.load(tmp_path / str(rank)) for rank in range(2))
    assert_same((state, steps, accuracy), second)
    assert steps == 12 * 4 and accuracy > 0.8 and state["likelihood.temperature"] != 1
