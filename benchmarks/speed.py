"""Time as a multiple of plain torch. Run it alone, on a quiet machine.

python -m benchmarks.speed

The methods of one comparison take turns, and each figure is the median over the rounds of the
ratio within a round. Plain torch gets the optimiser that fit uses.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import Tensor, nn
from torch.nn import functional

from models import CifarResNet, mlp, torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, fit, lift, predict
from pyro_empatch.network import init_to_network
from pyro_empatch.training import DirectLoss, measure_doubt

from .results import Results

Task = Callable[[], Any]
# Network, shape of a batch, steps a round, rounds.
CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int, int]] = {
    "MLP 13-50-10, batch 128": (partial(mlp, 13, 50, 10), (128, 13), 200, 15),
    "ResNet-18, 32 px, batch 64": (partial(torchvision_resnet, 18, 10), (64, 3, 32, 32), 3, 11),
    "ResNet-18, 224 px, batch 16": (partial(torchvision_resnet, 18), (16, 3, 224, 224), 1, 11),
    "ResNet-50, 224 px, batch 8": (partial(torchvision_resnet, 50), (8, 3, 224, 224), 1, 11),
    "ResNet-110, 32 px, batch 32": (partial(CifarResNet, 110), (32, 3, 32, 32), 2, 11),
    "ResNet-8, 32 px, batch 64": (partial(CifarResNet, 8), (64, 3, 32, 32), 2, 9),
}
MLP, SMALL_18, *_, RESNET_8 = CASES
RESNET_18, WIDE_MLP = partial(torchvision_resnet, 18, 10), partial(mlp, 784, 256, 256, 10)
# Network, shape of the inputs, calls a round, the guide's options.
PREDICTIONS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int, dict[str, Any]]] = {
    "ResNet-18, 32 px, 64 rows": (RESNET_18, (64, 3, 32, 32), 1, {}),
    "ResNet-18, 224 px, 4 rows": (RESNET_18, (4, 3, 224, 224), 1, {}),
    "ResNet-18, 224 px, 4 rows, output layer alone": (
        RESNET_18,
        (4, 3, 224, 224),
        1,
        {"sites": "output"},
    ),
    "ResNet-18, 224 px, 1 row": (RESNET_18, (1, 3, 224, 224), 1, {}),
    "MLP 784-256-256-10, 256 rows": (WIDE_MLP, (256, 784), 10, {}),
    "MLP 784-256-256-10, 1 row": (WIDE_MLP, (1, 784), 50, {}),
}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def take_turns(tasks: dict[str, Task], rounds: int) -> dict[str, Any]:
    """Each task's time over the first task's, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in tasks}
    for number in range(rounds + 1):
        for name in list(tasks)[:: 1 if number % 2 else -1]:
            start = now()
            own = tasks[name]()
            times[name].append(own if isinstance(own, float) else now() - start)
    return ratios({name: timings[1:] for name, timings in times.items()})


def ratios(times: dict[str, list[float]]) -> dict[str, Any]:
    first = next(iter(times.values()))
    by_method = {
        name: [a / b for a, b in zip(own, first, strict=True)] for name, own in times.items()
    }
    return {
        "seconds": statistics.median(first),
        "ratio": {name: statistics.median(own) for name, own in by_method.items()},
        "range": {name: [min(own), max(own)] for name, own in by_method.items()},
    }


def make_data(case: str, steps: int) -> tuple[Tensor, Tensor]:
    size, *shape = CASES[case][1]
    return torch.randn(size * steps, *shape), torch.randint(10, (size * steps,))


def pair(net: nn.Module, rows: int, sites: str = "patch", **options: Any) -> tuple[Any, Any]:
    model = lift(copy.deepcopy(net), "categorical", num_data=rows, sites=sites)
    return model, EnsemblePatchGuide(model, **options)


def plain_epoch(net: nn.Module, x: Tensor, y: Tensor, size: int) -> Task:
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, weight_decay=1e-5, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)

    def epoch() -> None:
        for rows in torch.randperm(len(x)).split(size):
            optimizer.zero_grad()
            loss = functional.cross_entropy(net(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            schedule.step()
            loss.item()

    return epoch


def step_ratio(
    build: Callable[[], nn.Module], x: Tensor, y: Tensor, size: int, rounds: int
) -> dict[str, Any]:
    """``fit`` itself, with a plain epoch run between its epochs by a callback.

    Its steps are timed from one update to the next, which leaves out the set-up and the backup
    that an epoch's first step makes: epochs of a few steps would exaggerate both.
    """
    steps = len(x) // size - 1
    plain = plain_epoch(build(), x[: size * steps], y[: size * steps], size)
    times: dict[str, list[float]] = {"plain": [], "ours": []}
    marks: list[float] = []

    def between(epoch: Any) -> None:
        if epoch.number == 0:
            epoch.optimizer.register_step_post_hook(lambda *_: marks.append(now()))
        start = now()
        plain()
        if epoch.number:
            times["plain"].append((now() - start) / steps)
            times["ours"].append((marks[-1] - marks[-1 - steps]) / steps)

    settings = {"epochs": rounds + 1, "lr": 1e-3, "batch_size": size, "holdout": None}
    fit(*pair(build(), len(x)), (x, y), callbacks=[between], progress=False, **settings)
    return ratios(times)


def fit_steps(case: str) -> dict[str, Any]:
    build, (size, *_), steps, rounds = CASES[case]
    return step_ratio(build, *make_data(case, steps + 1), size, rounds)


def one_epoch(size: int) -> dict[str, Any]:
    """A whole default ``fit`` of ResNet-18, against plain torch on the rows that it trains on."""
    x, y, net = torch.randn(2048, 3, 32, 32), torch.randint(10, (2048,)), RESNET_18()
    kept = len(x) - int(3 * len(x) ** 0.5)
    tasks: dict[str, Task] = {
        "plain": lambda: plain_epoch(copy.deepcopy(net), x[:kept], y[:kept], size)(),
        "ours": lambda: fit(*pair(net, len(x)), (x, y), epochs=1, batch_size=size, progress=False),
    }
    return take_turns(tasks, 3)


def svi_steps(case: str) -> dict[str, Any]:
    build, (size, *_), steps, rounds = CASES[case]
    x, y = make_data(case, 1)
    net, steps = build(), max(steps // 4, 1)

    def stock(make: Callable[[Any], Any], sites: str = "patch") -> Task:
        model = lift(copy.deepcopy(net), "categorical", num_data=50_000, sites=sites)
        guide = make(model)
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-4}), Trace_ELBO())
        return lambda: [svi.step(x, y) for _ in range(steps)]

    normal = partial(AutoNormal, init_loc_fn=init_to_network, init_scale=1e-3)
    plain = plain_epoch(copy.deepcopy(net), x, y, size)
    with pyro.settings.context(module_local_params=True):  # Two AutoNormals would share names.
        tasks = {
            "plain": lambda: [plain() for _ in range(steps)],
            "ours": stock(EnsemblePatchGuide),
            "AutoDelta, patch": stock(partial(AutoDelta, init_loc_fn=init_to_network)),
            "AutoNormal, patch": stock(normal),
            "AutoNormal, all weights": stock(normal, "all"),
            "bayesian-torch": bayesian_torch(copy.deepcopy(net), x, y, steps),
        }
        return take_turns(tasks, rounds)


def bayesian_torch(net: nn.Module, x: Tensor, y: Tensor, steps: int) -> Task:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss

    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0, "moped_enable": False}
    dnn_to_bnn(net, prior | {"posterior_rho_init": -5.0, "type": "Reparameterization"})
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (functional.cross_entropy(net(x), y) + get_kl_loss(net) / 50_000).backward()
        optimizer.step()

    return lambda: [step() for _ in range(steps)]


def compiled_steps(case: str) -> dict[str, Any]:
    """Steps of a user's own loop, on the plain loss and on ``DirectLoss``."""
    build, _, steps, rounds = CASES[case]
    (x, y), net = make_data(case, 1), build()
    torch.compiler.reset()  # Or the sizes of an earlier network would make every shape dynamic.

    def task(ours: bool, compiled: bool) -> Task:
        own = DirectLoss(*pair(net, 50_000)) if ours else copy.deepcopy(net)
        loss = own if ours else lambda x, y: functional.cross_entropy(own(x), y)
        optimizer = torch.optim.Adam(own.parameters(), 1e-4, fused=True)
        call = torch.compile(loss) if compiled else loss

        def step() -> None:
            optimizer.zero_grad()
            call(x, y).backward()
            optimizer.step()

        return lambda: [step() for _ in range(max(steps // 2, 1))]

    tasks = {
        ("ours" if ours else "plain") + " compiled" * compiled: task(ours, compiled)
        for ours in (False, True)
        for compiled in (False, True)
    }
    with pyro.validation_enabled(False):
        return take_turns(tasks, rounds)


def prediction(
    build: Callable[[], nn.Module], x: Tensor, rounds: int, repeats: int = 1, **options: Any
) -> dict[str, Any]:
    """The default ``predict``, with its Laplace pass, against one plain network and five."""
    nets = [build().eval() for _ in range(5)]
    model, guide = pair(nets[0], 50_000, **options)
    rows = torch.randn(600 if x.dim() == 2 else 64, *x.shape[1:])
    labels = torch.randint(10, rows.shape[:1])
    measure_doubt(model, guide, (rows, labels), (rows[:32], labels[:32]), batch_size=32)
    tasks = {
        "plain": lambda: nets[0](x).softmax(1),
        "ensemble": lambda: torch.stack([net(x).softmax(1) for net in nets]).mean(0),
        "ours": partial(predict, model, guide, x),
    }
    with torch.no_grad():
        return take_turns({name: repeated(task, repeats) for name, task in tasks.items()}, rounds)


def repeated(task: Task, count: int) -> Task:
    return lambda: [task() for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if device == "cuda":
        torch.set_default_device(device)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    jobs: dict[str, Task] = {f"fit/{case}": partial(fit_steps, case) for case in CASES}
    jobs |= {f"epoch/batch {size}": partial(one_epoch, size) for size in (32, 128)}
    jobs |= {f"svi/{case}": partial(svi_steps, case) for case in (MLP, SMALL_18)}
    jobs |= {
        f"predict/{name}": partial(prediction, build, torch.randn(shape), 15, repeats, **options)
        for name, (build, shape, repeats, options) in PREDICTIONS.items()
    }
    jobs |= {f"compile/{case}": partial(compiled_steps, case) for case in (MLP, RESNET_8)}
    Results("speed" if device == "cpu" else "speed-cuda").ensure_all(jobs)


if __name__ == "__main__":
    main()
