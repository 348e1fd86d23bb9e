"""Checkpoints and distributed training, with real processes."""

import signal

import pytest
import torch

from pyro_empatch import EnsemblePatchGuide, load, save

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    line,
    linear_model,
    python,
    state_of,
    torchrun,
)
from .worker import point_estimate, resumable

pytestmark = pytest.mark.slow


def test_a_run_killed_during_a_write_resumes_to_the_same_weights(tmp_path):
    killed = python("-m", "tests.training.worker", "die_while_writing", tmp_path, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed, unbroken = resumable(tmp_path / "run", seed=2), resumable(None, seed=1)
    assert_same(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("hand_written", [False, True])
def test_resuming_with_a_bootstrap_and_the_users_scheduler(hand_written, tmp_path):
    data = line() if hand_written else classes()

    def run(path, seed, stop=None):
        def interrupt(epoch):
            if epoch.number == stop:
                raise KeyboardInterrupt

        torch.manual_seed(seed)
        if hand_written:
            pair = linear_model, EnsemblePatchGuide(linear_model, coupling="joint")
        else:
            pair = classifier(coupling="joint", per_example=False)
        fit(
            *pair,
            data,
            epochs=6,
            batch_size=16,
            bootstrap=True,
            anchor=True,
            optimizer=lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 13]),
            checkpoint=path,
            callbacks=[interrupt],
        )
        return state_of(*pair)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", 1, stop=3)
    assert_same(run(tmp_path / "run", 2), run(None, 1))


def test_a_checkpoint_loads_but_serves_no_other_run(tmp_path):
    data, pair, path = classes(), classifier(), tmp_path / "run"
    fit(*pair, data, epochs=2, checkpoint=path)
    load(path, *(fresh := classifier()))
    assert_same(state_of(*fresh), state_of(*pair))
    with pytest.raises(ValueError, match="epochs = 2, and this one has 3"):
        fit(*classifier(), data, epochs=3, checkpoint=path)
    save(path, *pair)
    with pytest.raises(ValueError, match="would be overwritten"):
        fit(*classifier(), data, epochs=2, checkpoint=path)


def test_two_gloo_processes_match_one(tmp_path):
    torchrun("tests.training.worker", "two_processes", tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["point"], point_estimate(0, 16), atol=1e-5, rtol=1e-5)
    assert not torch.equal(first.pop("drawn"), second.pop("drawn"))
    assert all("given different data" in results.pop("refusal") for results in (first, second))
    assert_same(first, second)
    assert_same(first["whole"], first["broken"])
    load(tmp_path / "whole", *(fresh := classifier()))
    assert_same(state_of(*fresh), first["whole"])


def test_reentrant_checkpointing_across_processes_is_refused_with_its_cure(tmp_path):
    torchrun("tests.training.worker", "reentrant", tmp_path)
    for rank in range(2):
        assert "Pass use_reentrant=False" in (tmp_path / f"rank{rank}.txt").read_text()
