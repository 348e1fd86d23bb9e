"""The processor time of ``retrofit``, of ``predict`` and of ``fit``'s Laplace pass."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import pyro_empatch as ep
from models import torchvision_resnet

from ..deep.images import Rows
from ..deep.tasks import pretrained_text
from .bands import loader
from .regressions import table, table_network
from .tasks import cifar, convolutions, dense, fashion, run

CASES = {
    "ResNet-18, 20 classes": "output",
    "ResNet-18, 1,000 classes": "output",
    "MiniLM, 30 classes": "output",
    "Four convolutions, 6 classes": "output",
    "Four convolutions, all layers": "kronecker",
    "MLP regression, KFAC": "kronecker",
    "MLP regression, low rank": "low_rank",
}


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least processor time of so many runs."""
    timings = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        timings.append(time.process_time() - start)
    return min(timings)


def _case(name: str, folder: Path) -> tuple[nn.Module, Rows, Rows]:
    torch.manual_seed(0)
    if name.startswith("MLP"):
        rows, held, *_ = table("concrete", folder, 0, gap=False)
        return table_network("concrete,0", rows, 0), rows, held
    if name.startswith("MiniLM"):
        text = pretrained_text(folder)
        return text.build().eval(), text.train, (text.validation[0][::3], text.validation[1][::3])
    task = (fashion if name.startswith("Four") else cifar)(folder, 0)
    net, count = task.net, 5000 if name.startswith("Four") else 768
    if "1,000" in name:
        net = torchvision_resnet(18, 1000).eval()
    return net, *(
        (x[:n].contiguous(), y[:n]) for (x, y), n in ((task.train, count), (task.held, count // 5))
    )


def costs(name: str, folder: Path) -> dict[str, float]:
    """In plain passes over the same rows. laplace-torch is timed up to its first prediction."""
    from laplace import Laplace
    from laplace.curvature import GGNInterface

    (net, rows, held), kind = _case(name, folder), CASES[name]
    regression, pairs = rows[1].is_floating_point(), []
    options = {"sites": "output"} if kind == "output" else {"sites": "all", "scale": kind}
    likelihood, repeats = "normal" if regression else "categorical", 1 if "-18" in name else 2

    def ours(rows: Rows = rows, held: Rows = held) -> None:
        pairs.append(ep.retrofit(net, likelihood, rows, held, progress=False, **options))

    def theirs() -> None:
        fitted = Laplace(
            net,
            "regression" if regression else "classification",
            "last_layer" if kind == "output" else "all",
            "full" if kind == "low_rank" else "kron",
            backend=GGNInterface if kind == "low_rank" else None,  # Its quickest for each.
        )
        fitted.fit(loader(rows))
        if kind != "low_rank":
            fitted.optimize_prior_precision(pred_type="glm", method="marglik")
        fitted(
            held[0][:1],
            **{} if regression else {"pred_type": "nn", "link_approx": "mc", "n_samples": 1},
        )

    ours(*((x[:8], y[:8]) for x, y in (rows, held)))  # Late imports are no part of it.
    whole = seconds(lambda: (run(net, rows[0]), run(net, held[0])), repeats)
    passes = {"pass": whole, "retrofit": seconds(ours, repeats) / whole}
    new = rows[0][:256]
    times = [
        (seconds(lambda: ep.predict(*pairs[-1], new)), seconds(lambda: run(net, new)))
        for _ in range(3)
    ]
    passes["predict"] = min(a for a, _ in times) / min(b for _, b in times)
    for module in net.modules():  # Its Kronecker factors are for dense layers alone.
        module.requires_grad_(False) if isinstance(module, nn.BatchNorm2d) else None
    return passes | {"laplace": seconds(theirs) / whole}


def after_fit(name: str, folder: Path) -> dict[str, float]:
    """Seconds of training and of the Laplace pass, and what that does to ``predict`` and files."""
    torch.manual_seed(0)
    if name == "Concrete":
        rows, net, epochs = table("concrete", folder, 0, gap=False)[0], dense(8, 64, 64, 1), 200
    else:
        rows, epochs = fashion(folder, 0).train, 20
        net = (
            convolutions(1, 6)
            if "MLP" not in name
            else nn.Sequential(nn.Flatten(), *dense(196, 128, 128, 6))
        )
    model = ep.lift(net, "normal" if name == "Concrete" else "categorical", num_data=len(rows[1]))
    guide, path = ep.EnsemblePatchGuide(model), Path("output/retrofit/cost.safetensors")
    measured = {
        "training": seconds(
            lambda: ep.fit(model, guide, rows, epochs=epochs, doubt=False, progress=False)
        )
    }

    def measures() -> tuple[float, int]:
        ep.save(path, model, guide)
        return seconds(lambda: ep.predict(model, guide, rows[0][:1024]), 5), path.stat().st_size

    before, held = measures(), tuple(part[: int(3 * len(part) ** 0.5)] for part in rows)
    measured["doubt"] = seconds(lambda: ep.training.measure_doubt(model, guide, rows, held), 2)
    after = measures()
    return measured | {"predict": after[0] / before[0], "file": [before[1] / 1e6, after[1] / 1e6]}
