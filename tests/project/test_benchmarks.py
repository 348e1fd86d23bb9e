"""The benchmarks' loaders and commands, on small generated files."""

import gzip
import hashlib
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from benchmarks.images import __main__ as images
from benchmarks.images.corruptions import CORRUPTIONS, SEVERITIES, corrupt
from benchmarks.images.data import batches, load_splits, shift_and_flip
from benchmarks.images.scoring import metrics
from benchmarks.posteriors import models, reference
from benchmarks.results import Results
from benchmarks.tabular import __main__ as tabular
from benchmarks.tabular import networks
from benchmarks.tabular.data import read_split
from tutorials import imagenet

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"num_train": 8, "num_validation": 2, "augment": False}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    torch.set_flush_denormal(False)


def pixels(*shape):
    return np.random.randint(256, size=shape, dtype=np.uint8)


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.tobytes()))


def write_folder(root):
    for part in ("train", "val"):
        for label, colour in enumerate([(255, 0, 0), (0, 0, 255)]):
            (root / part / str(label)).mkdir(parents=True)
            for i in range(5):
                Image.new("RGB", (40 + i, 36), colour).save(root / part / str(label) / f"{i}.png")


def test_fashion_mnist_files(tmp_path):
    x, y = pixels(10, 28, 28), np.arange(10, dtype=np.uint8)
    for part in ("train", "t10k"):
        write_idx(tmp_path / f"{part}-images-idx3-ubyte.gz", x)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte.gz", y)
    splits = load_splits("fashion-mnist", tmp_path, **SIZES)
    found, labels = next(batches(splits.validation))
    np.testing.assert_allclose(found[:, 0], x[8:] / 255, atol=1e-6)
    assert labels.tolist() == [8, 9] and len(splits.train) == 8
    whole = load_splits("fashion-mnist", tmp_path, **SIZES | {"num_train": None})
    assert (len(whole.train), whole.test.y.tolist()) == (10, list(range(8)))
    with pytest.raises(ValueError, match="more than the 10"):
        load_splits("fashion-mnist", tmp_path, **SIZES | {"num_train": 9})


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_files(name, key, tmp_path, monkeypatch):
    import torchvision

    source, x = getattr(torchvision.datasets, name.upper()), pixels(10, 3, 32, 32)
    (folder := tmp_path / source.base_folder).mkdir()

    def write(file, content):
        (folder / file).write_bytes(raw := pickle.dumps(content))
        return hashlib.md5(raw).hexdigest()

    for part in ("train_list", "test_list"):
        checksum = write(part, {"data": x.reshape(10, -1), key: list(range(10))})
        monkeypatch.setattr(source, part, [[part, checksum]])
    meta = {"filename": "meta", "key": "names", "md5": write("meta", {"names": list("abcdefghij")})}
    monkeypatch.setattr(source, "meta", meta)
    splits = load_splits(name, tmp_path, **SIZES)
    np.testing.assert_allclose(next(batches(splits.test))[0], x / 255, atol=1e-6)
    assert (splits.num_classes, splits.channels, splits.size) == (10, 3, 32)


def test_the_whole_command_on_a_folder_and_resuming_it(tmp_path, monkeypatch):
    write_folder(tmp_path / "data")
    x, y = next(batches(load_splits("folder", tmp_path / "data", size=8, **SIZES).train))
    assert x.shape == (8, 3, 8, 8) and torch.equal(x[:, 2, 0, 0], y.float())
    methods = [
        "MAP, temperature",
        "MC dropout",
        "AutoNormal, patch",
        "Deep ensemble of 5",
        "Ours, no temperature",
    ]
    command = ["--dataset=folder", "--data=data", "--size=8", "--train=8", "--validation=2"]
    command += ["--epochs=1", "--seeds=1", "--grid=short", "--results=.", "--methods", *methods]
    images.main(command)
    found = Results("images-10k", tmp_path).read()
    assert all(found[f"test/{method}/0"]["corrupted"]["nll"] > 0 for method in methods)
    tried = {key: found[key]["nll"] for key in found if key.startswith("tune/MAP/")}
    best = json.loads(min(tried, key=tried.get).removeprefix("tune/MAP/"))
    assert len(tried) == 2 and found["test/Deep ensemble of 5/0"]["options"] == best
    monkeypatch.setattr(images, "tested", lambda *_: pytest.fail("It ran again."))
    images.main(command)
    with pytest.raises(SystemExit, match="another problem"):
        images.main([*command, "--epochs=2"])


def test_imagenet_script_on_a_small_tree(tmp_path, capsys):
    write_folder(tmp_path / "data")
    options = ["data", "--epochs=1", "--size=32", "--workers=0", "--lr=0.001"]
    imagenet.main(imagenet.parser.parse_args(options))
    assert "accuracy" in capsys.readouterr().out
    assert (tmp_path / "output" / "resnet18.safetensors").exists()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruptions_grow_with_severity(name):
    x = torch.rand(8, 3, 28, 28)
    damage = [(corrupt(x, name, level) - x).abs().mean().item() for level in SEVERITIES]
    assert 0 < damage[0] < damage[2] < damage[4]


def test_augmentation_only_shifts_and_mirrors():
    x = torch.zeros(200, 1, 28, 28)
    x[:, 0, 10, 5] = 1
    _, _, rows, columns = shift_and_flip(x).nonzero().T
    assert set(rows.tolist()) == set(range(8, 13))
    assert set(columns.tolist()) == {*range(3, 8), *range(20, 25)}


def test_metrics_by_hand():
    found = metrics(torch.tensor([[0.9, 0.1], [0.7, 0.3]]).log(), torch.tensor([0, 1]))
    expected = {"accuracy": 0.5, "nll": -np.log(0.27) / 2, "ece": 0.4, "brier": 0.5}
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_baselines_scores_are_those_of_the_truth_in_the_targets_own_units(tmp_path):
    x = np.random.randn(900, 2)
    (folder := tmp_path / "yacht" / "data").mkdir(parents=True)
    np.savetxt(folder / "data.txt", np.c_[x, 1000 * np.sin(x[:, 0]) + 200 * np.random.randn(900)])
    parts = {"features": [0, 1], "target": [2], "train_0": range(300), "test_0": range(300, 900)}
    for part, rows in parts.items():
        np.savetxt(folder / f"index_{part}.txt", list(rows), "%d")
    found = tabular.baseline("Gaussian process", *read_split("yacht", tmp_path, 0), seed=0)
    assert found["log_likelihood"] == pytest.approx(-stats.norm.entropy(0, 200), abs=0.1)
    assert found["rmse"] == pytest.approx(200, rel=0.1)
    assert found["coverage"] == pytest.approx(0.9, abs=0.06)


def test_the_ensembles_networks_are_unconnected():
    net = networks.Networks(x := torch.randn(20, 2), 3, embedded=True, dropout=0.0)
    net(x.expand(3, -1, -1))[0][1].sum().backward()
    assert all(not p.grad[0::2].any() and p.grad[1].any() for p in net.parameters())


def test_the_distance_is_the_quantiles_gap_in_deviations():
    exact = stats.norm.ppf(reference.LEVELS)[:, None] * [1, 10], np.array([1, 10])
    draws = {"w": (np.random.randn(50_000, 2) + np.array([0, 0.5])) * [1, 10]}
    case = models.Case(print, ("w",))
    assert reference.distance(draws, case, exact) == pytest.approx(0.25, abs=0.015)
