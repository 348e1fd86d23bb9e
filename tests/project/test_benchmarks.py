"""The benchmarks' loaders and commands, on small generated files."""

import gzip

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from benchmarks.deep import __main__ as deep
from benchmarks.deep import methods, tasks
from benchmarks.deep.corruptions import CORRUPTIONS, SEVERITIES, corrupt
from benchmarks.deep.images import fashion_mnist, shift_and_flip
from benchmarks.posteriors import models, reference
from benchmarks.results import Results
from benchmarks.tabular import __main__ as tabular
from benchmarks.tabular import networks
from benchmarks.tabular.data import read_split
from models import mlp
from pyro_empatch import EnsemblePatchGuide, lift
from tutorials import imagenet

from ..scenarios import classes, fit, line

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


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
    images, labels = fashion_mnist(tmp_path)[1]
    np.testing.assert_allclose(images[:, 0], x / 255, atol=1e-6)
    assert labels.tolist() == list(range(10))


def test_the_baselines_get_the_rows_that_fit_trains_on():
    (x, y), seen = classes(1000), set()
    model = lift(mlp(4, 3, 3), "categorical", num_data=1000)
    model.net.register_forward_pre_hook(
        lambda net, args: seen.update(args[0][:, 0].tolist() if net.training else ())
    )
    fit(model, EnsemblePatchGuide(model), (x, y), epochs=1)
    assert seen == set(methods.split_as_fit_does((x, y))[0][0][:, 0].tolist())


def test_a_calibrated_baseline_has_the_truths_score():
    x, y = line(5000)
    task = tasks.Task(print, (x, y), (x, y), (x, y))
    held = methods.split_as_fit_does(task.train)[1][0]
    outputs = {
        k: (v @ torch.linspace(-1, 1, 3))[None, :, None] for k, v in (("held", held), ("test", x))
    }
    expected = {"rmse": 0.5, "nll": stats.norm.entropy(0, 0.5)}
    assert methods.calibrated_scores(task, outputs)["test"] == pytest.approx(expected, abs=0.03)


def test_every_stage_runs_and_validation_chooses_the_rate(tmp_path, monkeypatch):
    task = tasks.Task(lambda: mlp(4, 8, 3), classes(500), classes(), classes(), classes())
    monkeypatch.setitem(tasks.SETTINGS, "toy", tasks.Setting("Toy", lambda _: task, 2))
    benchmark = deep.Benchmark("toy", tmp_path, Results("deep", tmp_path))
    for stage in deep.STAGES:
        benchmark.stage(stage)
    results = benchmark.results.read()
    tried = {lr: results[f"toy/ours, lr={lr}/0"]["validation"]["nll"] for lr in (0.003, 0.01, 0.03)}
    assert min(tried, key=tried.get) == 0.03
    assert "toy/ours, lr=0.03/2" in results and "toy/ours, lr=0.003/2" not in results
    monkeypatch.setattr(methods, "ours", lambda *_, **__: pytest.fail("It ran again."))
    benchmark.stage("main")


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


def test_a_baselines_scores_are_those_of_the_truth_in_the_targets_own_units(tmp_path):
    x = np.random.randn(900, 2)
    (folder := tmp_path / "yacht" / "data").mkdir(parents=True)
    np.savetxt(folder / "data.txt", np.c_[x, 1000 * np.sin(x[:, 0]) + 200 * np.random.randn(900)])
    parts = {"features": [0, 1], "target": [2], "train_0": range(300), "test_0": range(300, 900)}
    for part, rows in parts.items():
        np.savetxt(folder / f"index_{part}.txt", list(rows), "%d")
    scores = tabular.baseline("Gaussian process", *read_split("yacht", tmp_path, 0), seed=0)
    assert scores["log_likelihood"] == pytest.approx(-stats.norm.entropy(0, 200), abs=0.1)
    assert scores["rmse"] == pytest.approx(200, rel=0.1)
    assert scores["coverage"] == pytest.approx(0.9, abs=0.06)


def test_the_ensembles_networks_are_unconnected():
    net = networks.Networks(x := torch.randn(20, 2), 3, embedded=True, dropout=0.0)
    net(x.expand(3, -1, -1))[0][1].sum().backward()
    assert all(not p.grad[0::2].any() and p.grad[1].any() for p in net.parameters())


def test_the_distance_is_the_worst_quantiles_gap_in_deviations():
    exact = stats.norm.ppf(reference.LEVELS)[:, None] * [1, 10], np.array([1, 10])
    draws = {"w": (np.random.randn(50_000, 2) + np.array([0, 0.5])) * [1, 10]}
    case = models.Case(print, ("w",))
    assert reference.distance(draws, case, exact) == pytest.approx(0.5, abs=0.02)
