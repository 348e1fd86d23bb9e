"""The posterior guide and its chains, beside Pyro's autoguides, NumPyro's NUTS and nutpie.

python -m benchmarks.posteriors --data FOLDER

FOLDER has a JSON file for each posteriordb model: see docs/posterior-results.md.
"""

import argparse
import itertools
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch

from pyro_empatch import sample, to_arviz
from pyro_empatch.diagnostics import diagnose

from ..results import Results
from . import chains, modules, scale, swap
from .analyses import analysis_cases, multimodal_cases
from .models import Case, own_cases, posteriordb_cases, pyro_backend
from .networks import gap
from .reference import distance, guide_draws, reference_of
from .scale import fitted

SEEDS, MULTIMODAL_SEEDS, RATES = 5, 10, swap.RATES
UNDER_SVI = ("hierarchical, centred", "hierarchical, minibatches", "conjugate", "splines")
EXPORTED = ("counts in groups", "mixture", "splines", "item responses", "local level", "frailty")
ON_TWO_CORES = ("splines", "sparse-axis GP", "stochastic volatility")


def our_fit(name: str, case: Case, seed: int) -> dict[str, Any]:
    reference, model = reference_of(name, case), case.build(pyro_backend())
    pyro.set_rng_seed(seed)
    guide, seconds = fitted(model)
    return {
        "seconds": seconds,
        "distance": distance(guide_draws(model, guide, case.sites), case, reference),
        "verdict": diagnose(model, guide).verdict,
    }


def two_modes_model(share: float) -> Callable[[], object]:
    """``share`` of the mass is above zero, in a mode that is three times as wide as the other."""
    parts = dist.Normal(torch.tensor([-4.0, 4.0]), torch.tensor([0.2, 0.6]))
    prior = dist.MixtureSameFamily(dist.Categorical(torch.tensor([1 - share, share])), parts)
    return lambda: pyro.sample("z", prior)


def two_modes(share: float, seed: int) -> float:
    pyro.set_rng_seed(seed)
    model = two_modes_model(share)
    return (guide_draws(model, fitted(model)[0], ("z",))["z"] > 0).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default=[""], nargs="+", help="run the jobs that start so")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    model = two_modes_model(0.5)  # Imports are no part of any timing.
    to_arviz(model, sample(model, ess=10, progress=False))
    hard, usual = analysis_cases(), posteriordb_cases(options.data) | own_cases()
    jobs: dict[str, Any] = {}
    for name, case in hard.items():  # A model's timings lie together, since machines drift.
        for seed in range(MULTIMODAL_SEEDS if name in multimodal_cases() else SEEDS):
            jobs[f"chains/{name}/{seed}"] = partial(chains.our_chains, name, case, seed)
        jobs[f"numpyro/{name}"] = partial(chains.numpyro_seconds, case)
        jobs[f"pyro/{name}"] = partial(chains.pyro_step_seconds, case)
        if "volatility" not in name:  # Through Python, those take it many minutes.
            jobs[f"nutpie/{name}"] = partial(chains.nutpie_seconds, case)
    for name, case in (hard | usual).items():
        if "minibatch" not in name:
            jobs[f"guide/{name}/0"] = partial(our_fit, name, case, 0)
    for name, kind, rate, seed in itertools.product(UNDER_SVI, chains.GUIDES, RATES, range(3)):
        run = partial(chains.under_svi, name, (hard | usual)[name], kind, rate, seed)
        jobs[f"svi/{name}/{kind}/{rate}/{seed}"] = run
    for key in itertools.product(swap.TASKS, swap.GUIDES, RATES, range(swap.SEEDS)):
        jobs["swap/" + "/".join(map(str, key))] = partial(swap.final_elbo, *key)
    for name in EXPORTED:
        jobs[f"export/{name}"] = partial(chains.export_seconds, hard[name])
    for name, case in ({name: hard[name] for name in ON_TWO_CORES} | scale.costly_cases()).items():
        jobs |= {
            f"cores/{name}/{seed}": partial(chains.on_two_cores, case, seed) for seed in range(3)
        }
    for seed in range(3):
        jobs |= {f"modes/{p}/{seed}": partial(two_modes, p, seed) for p in (0.1, 0.3, 0.5, 0.8)}
        for task, kind in itertools.product(modules.TASKS, modules.GUIDES):
            jobs[f"modules/{task}/{kind}/{seed}"] = partial(modules.scores, task, kind, seed)
    jobs |= {f"scale/{name}": partial(scale.measure, name) for name in scale.SIZES} | {"gap": gap}
    Results("posteriors").ensure_all(
        {k: job for k, job in jobs.items() if k.startswith(tuple(options.only))}
    )


if __name__ == "__main__":
    main()
