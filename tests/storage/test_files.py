import copy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.prediction import calibrate

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    line,
    python,
    seeded_mean,
    small_net,
    state_of,
)

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


@pytest.fixture
def saved(tmp_path):
    data = classes()
    pair = classifier(weights=[0.1, 0.1, 0.2, 0.2, 0.4], coupling="unit", sigma=0.05)
    fit(*pair, data, epochs=2)
    calibrate(*pair, data)
    save(tmp_path / "fit", *pair)
    return tmp_path / "fit", pair


@pytest.mark.slow
def test_a_new_process_predicts_the_same_with_no_data(saved):
    path, pair = saved
    script = (
        "import sys, torch; from tests.storage.test_files import *; pair = classifier();"
        "load(sys.argv[1], *pair); print(seeded_mean(*pair, torch.eye(4)).tolist())"
    )
    assert python("-c", script, path).stdout.strip() == str(
        seeded_mean(*pair, torch.eye(4)).tolist()
    )


def test_the_version_1_file_opens_whole():
    model, guide = classifier(num_components=2)
    load(VERSION_1, model, guide)
    assert (guide.coupling, guide.sigma, guide.weights.tolist()) == ("joint", 0, [0.25, 0.75])
    assert model.prior_scale == 2
    probabilities = predict(model, guide, torch.eye(4)[:1]).mean[0].tolist()
    assert probabilities == pytest.approx([0.2981943, 0.2442355, 0.4575701], abs=1e-6)


def test_hand_written_model_with_constraints_and_params(tmp_path):
    def model(x, y=None):
        shift = pyro.param("shift", torch.tensor(1.0), constraint=dist.constraints.positive)
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        s = pyro.sample("s", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ w + shift, s), obs=y)

    x, y = line()
    guide = EnsemblePatchGuide(model, sites="w")
    fit(model, guide, (x, y), epochs=5, lr=0.1)
    save(tmp_path / "fit", model, guide)
    expected = seeded_mean(model, guide, x)
    pyro.clear_param_store()
    load(tmp_path / "fit", model, fresh := EnsemblePatchGuide(model))
    assert_same(fresh.components(), guide.components())
    assert_same(seeded_mean(model, fresh, x), expected)
    assert_same(fresh.median(), guide.median())


def test_autonormal_on_a_lifted_model(tmp_path):
    data, model, fresh = classes(), classifier()[0], classifier()[0]
    fit(model, guide := AutoNormal(model), data, epochs=2)
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", fresh, loaded := AutoNormal(fresh))
    assert_same(seeded_mean(fresh, loaded, data[0]), seeded_mean(model, guide, data[0]))


def test_the_patch_alone_is_tied_to_its_backbone(tmp_path):
    data, net, path = classes(), small_net().requires_grad_(False), tmp_path / "patch"
    model, fresh = (lift(copy.deepcopy(net), "categorical", num_data=40) for _ in range(2))
    fit(model, guide := EnsemblePatchGuide(model), data, epochs=2)
    save(path, model, guide, patch_only=True)
    assert "0/model/net.0.weight" not in load_file(path)
    load(path, fresh, loaded := EnsemblePatchGuide(fresh))
    assert_same(seeded_mean(fresh, loaded, data[0]), seeded_mean(model, guide, data[0]))
    with pytest.raises(ValueError, match="fingerprint"):
        load(path, *classifier())


def newer(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"version": "5"}
    save_file({name: t.clone() for name, t in load_file(path).items()}, path, metadata)


def flipped(path):
    raw = bytearray(path.read_bytes())
    raw[-5] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flipped, "checksum"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (
            lambda path: save_file({"a": torch.ones(1)}, path),
            "not one that pyro_empatch.save wrote",
        ),
        (newer, "version 5, which is newer"),
        (lambda path: save(path, *classifier(num_components=3)), "num_components = 3"),
        (lambda path: save(path, *classifier(sites="norm")), "patch = "),
        (lambda path: save(path, *classifier(nn.LayerNorm)), "it holds nothing"),
        (lambda path: path.unlink(), "no file"),
    ],
)
def test_a_bad_file_names_the_cause_and_changes_nothing(saved, damage, message):
    damage(saved[0])
    pair = classifier()
    before = state_of(*pair)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(saved[0], *pair)
    assert_same(state_of(*pair), before)
    assert pair[1].coupling == "layer"


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    path, before = saved[0], saved[0].read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(path, *classifier())
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_keeps_the_mode_expands_a_tilde_and_clears_a_killed_writers_file(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "fit").touch(0o600)
    (tmp_path / f".fit.{socket.gethostname()}.{2**22 + 1}.0.partial").touch()
    save("~/fit", *classifier())
    load("~/fit", *classifier())
    assert [(p.name, p.stat().st_mode & 0o777) for p in tmp_path.iterdir()] == [("fit", 0o600)]


def test_two_writers_may_save_to_one_path(tmp_path, monkeypatch):
    both, pair = threading.Barrier(2), classifier()
    monkeypatch.setattr("os.fsync", lambda _: both.wait(20))
    with ThreadPoolExecutor(2) as writers:
        list(writers.map(lambda _: save(tmp_path / "fit", *pair), range(2)))
    load(tmp_path / "fit", *(fresh := classifier()))
    torch.testing.assert_close(fresh[1].components(), pair[1].components())
    assert list(tmp_path.iterdir()) == [tmp_path / "fit"]
