"""Time as a multiple of plain torch. Run it alone, on a quiet machine.

python -m benchmarks.speed

The methods of one comparison take turns, and each figure is the median over the rounds of the
ratio within a round. Plain torch gets the optimiser, groups and schedule that fit uses.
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
from torch import nn
from torch.nn import functional

from models import CifarResNet, mlp, torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, fit, lift, predict
from pyro_empatch.network import init_to_network
from pyro_empatch.training import DirectLoss

from .results import Results

Task = Callable[[], Any]
# Network, shape of a batch, steps a round, rounds.
CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int, int]] = {
    "MLP 13-50-10, batch 128": (partial(mlp, 13, 50, 10), (128, 13), 200, 15),
    "ResNet-18, 32 px, batch 64": (partial(torchvision_resnet, 18, 10), (64, 3, 32, 32), 3, 7),
    "ResNet-18, 224 px, batch 16": (partial(torchvision_resnet, 18), (16, 3, 224, 224), 1, 5),
    "ResNet-50, 224 px, batch 8": (partial(torchvision_resnet, 50), (8, 3, 224, 224), 1, 5),
    "ResNet-110, 32 px, batch 32": (partial(CifarResNet, 110), (32, 3, 32, 32), 1, 7),
    "ResNet-8, 32 px, batch 64": (partial(CifarResNet, 8), (64, 3, 32, 32), 2, 9),
}
MLP, SMALL_18, LARGE_18, *_, RESNET_8 = CASES


def take_turns(tasks: dict[str, Task], rounds: int) -> dict[str, Any]:
    """Each task's time over the first task's, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in tasks}
    for number in range(rounds + 1):
        for name in list(tasks)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            own = tasks[name]()
            times[name].append(own if isinstance(own, float) else time.perf_counter() - start)
    return ratios({name: each[1:] for name, each in times.items()})


def ratios(times: dict[str, list[float]]) -> dict[str, Any]:
    first = next(iter(times.values()))
    each = {name: [a / b for a, b in zip(own, first, strict=True)] for name, own in times.items()}
    return {
        "seconds": statistics.median(first),
        "ratio": {name: statistics.median(own) for name, own in each.items()},
        "range": {name: [min(own), max(own)] for name, own in each.items()},
    }


def make_data(case: str, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    size, *shape = CASES[case][1]
    return torch.randn(size * steps, *shape), torch.randint(10, (size * steps,))


def pair(net: nn.Module, rows: int, sites: str = "patch", **options: Any) -> tuple[Any, Any]:
    model = lift(copy.deepcopy(net), "categorical", num_data=rows, sites=sites)
    return model, EnsemblePatchGuide(model, **options)


def plain_epoch(net: nn.Module, x: torch.Tensor, y: torch.Tensor, size: int) -> Task:
    patch = lift(net, "categorical", num_data=len(x)).site_names
    groups = [
        {"params": [p for name, p in net.named_parameters() if name not in patch]},
        {"params": [net.get_parameter(name) for name in patch], "lr": 3e-4},
    ]
    optimizer = torch.optim.Adam(groups, 1e-3, weight_decay=1e-5, fused=True)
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


def fit_steps(case: str, variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """``fit`` itself, with a plain epoch run between its epochs by a callback.

    Its steps are timed from one update to the next, which leaves out the set-up and the backup
    that an epoch's first step makes: epochs of a few steps would exaggerate both.
    """
    build, (size, *_), steps, rounds = CASES[case]
    x, y = make_data(case, steps + 1)
    plain = plain_epoch(build(), x[: size * steps], y[: size * steps], size)
    found: dict[str, Any] = {"ratio": {}, "range": {}}
    for name, options in variants.items():
        times: dict[str, list[float]] = {"plain": [], name: []}
        marks: list[float] = []

        def between(epoch: Any, name: str = name, times: Any = times, marks: Any = marks) -> None:
            if epoch.number == 0:
                epoch.optimizer.register_step_post_hook(
                    lambda *_: marks.append(time.perf_counter())
                )
            start = time.perf_counter()
            plain()
            if epoch.number:
                times["plain"].append(time.perf_counter() - start)
                times[name].append(marks[-1] - marks[-1 - steps])

        settings = {"epochs": rounds + 1, "lr": 1e-3, "batch_size": size, "progress": False}
        settings["holdout"] = None
        fit(*pair(build(), len(x), **options), (x, y), callbacks=[between], **settings)
        own = ratios(times)
        found["seconds"] = own["seconds"] / steps
        for key in ("ratio", "range"):
            found[key][name] = own[key][name]
    return found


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


def bayesian_torch(net: nn.Module, x: torch.Tensor, y: torch.Tensor, steps: int) -> Task:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss

    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0, "moped_enable": False}
    dnn_to_bnn(net, prior | {"posterior_rho_init": -5.0, "type": "Reparameterization"})
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (functional.cross_entropy(net(x), y) + get_kl_loss(net) / 50_000).backward()
        optimizer.step()

    return lambda: [step() for _ in range(steps)]


def loss_steps(case: str, variants: dict[str, dict[str, Any]], rounds: int) -> dict[str, Any]:
    """Steps of a user's own loop on ``DirectLoss``, against the first variant."""
    build, _, steps, _ = CASES[case]
    (x, y), net = make_data(case, 1), build()
    torch.compiler.reset()  # Or the sizes of an earlier network would make every shape dynamic.

    def task(compiled: bool = False, **options: Any) -> Task:
        loss = DirectLoss(*pair(net, 50_000, **options))
        optimizer = torch.optim.Adam(loss.parameters(), 1e-4, fused=True)
        call = torch.compile(loss) if compiled else loss

        def step() -> None:
            optimizer.zero_grad()
            call(x, y).backward()
            optimizer.step()

        return lambda: [step() for _ in range(max(steps // 2, 1))]

    with pyro.validation_enabled(False):
        return take_turns({name: task(**options) for name, options in variants.items()}, rounds)


def prediction(
    case: str, passes: int, draws: int | None, rounds: int, **options: Any
) -> dict[str, Any]:
    """``predict`` with ``draws`` draws, against ``passes`` plain forward passes."""
    net, (x, _) = CASES[case][0]().eval(), make_data(case, 1)
    model, guide = pair(net, 50_000, **options)
    plain = torch.no_grad()(lambda: [net(x).softmax(1) for _ in range(passes)])
    return take_turns(
        {"plain": plain, "ours": partial(predict, model, guide, x, num_samples=draws)}, rounds
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    compiling = {"eager": {}, "compiled": {"compiled": True}}
    jobs: dict[str, Task] = {
        f"fit/{case}": partial(fit_steps, case, {"ours": {}, "lean": {"gains": None}})
        for case in CASES
    }
    jobs |= {f"svi/{case}": partial(svi_steps, case) for case in (MLP, SMALL_18)}
    jobs |= {
        "predict/default": partial(prediction, SMALL_18, 1, None, 7),
        "predict/output": partial(prediction, LARGE_18, 1, 100, 3, sites="output"),
    }
    jobs |= {f"compile/{case}": partial(loss_steps, case, compiling, 9) for case in (MLP, RESNET_8)}
    Results("speed").ensure_all(jobs)


if __name__ == "__main__":
    main()
