"""EnsemblePatchGuide.posterior beside Pyro's autoguides, NUTS and Pathfinder.

python -m benchmarks.posteriors --data FOLDER

FOLDER has a JSON file for each posteriordb model: see docs/posterior-results.md.
"""

import argparse
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from pyro_empatch import to_arviz
from pyro_empatch.diagnostics import diagnose, resample

from ..results import Results
from . import methods, scale
from .models import Case, hard_cases, own_cases, posteriordb_cases, pyro_backend
from .networks import gap
from .reference import distance, guide_draws, reference_of, with_deterministic

SEEDS = 3


def our_fit(name: str, case: Case, seed: int) -> dict[str, Any]:
    reference, model = reference_of(name, case), case.build(pyro_backend())
    pyro.set_rng_seed(seed)
    guide, seconds = methods.ours(model)
    report, corrected = diagnose(model, guide), resample(model, guide, num_samples=4000)
    return {
        "seconds": seconds,
        "distance": distance(guide_draws(model, guide, case.sites), case, reference),
        "resampled": distance(with_deterministic(model, corrected, case.sites), case, reference),
        **{key: getattr(report, key) for key in ("verdict", "pareto_k", "relative_ess", "shift")},
    }


def loo(model: Any, fit: Any) -> tuple[float, float]:
    import arviz

    found = arviz.loo(to_arviz(model, fit, log_prior=False))
    return float(getattr(found, "elpd_loo", None) or found.elpd), float(found.se)


def rivals(name: str, case: Case) -> dict[str, Any]:
    """Ours is timed again here, in one run with Pyro's NUTS."""
    reference, model = reference_of(name, case), case.build(pyro_backend())
    pyro.set_rng_seed(0)
    guide, seconds = methods.ours(model)
    size, known = sum(m[0].numel() for m in guide.components().values()), resample(model, guide)
    nuts, nuts_seconds = methods.pyro_nuts(model, size)
    kinds = AutoNormal, AutoMultivariateNormal
    latents = {kind.__name__: methods.autoguide(kind, model, known) for kind in kinds}
    draws = {key: with_deterministic(model, own, case.sites) for key, own in latents.items()}
    return {
        "size": size,
        "distance": {key: distance(own, case, reference) for key, own in draws.items()},
        "seconds": {"Ours": seconds, "Pyro NUTS": nuts_seconds},
        "finished": nuts is not None,
    }


def jax_rivals(name: str, case: Case) -> dict[str, Any]:
    reference, model = reference_of(name, case), case.build(pyro_backend())
    pyro.set_rng_seed(0)
    guide, seconds = methods.ours(model)
    size = sum(means[0].numel() for means in guide.components().values())
    found = {
        "NumPyro NUTS": methods.jax_nuts(case.build, size),
        "Pathfinder": methods.pathfinder(case.build),
    }
    gap = None
    if name != "gp_regr":  # Its one observation is the whole vector.
        samples = {
            site: torch.tensor(found["NumPyro NUTS"][0][site]) for site in guide.components()
        }
        (ours, _), (nuts, error) = loo(model, guide), loo(model, samples)
        gap = [ours - nuts, error]
    return {
        "distance": {
            k: min(distance(draws, case, reference), 1e6) for k, (draws, _) in found.items()
        },
        "seconds": {"Ours": seconds} | {key: own for key, (_, own) in found.items()},
        "loo": gap,
    }


def two_modes_model(share: float) -> methods.Model:
    """``share`` of the mass is above zero, in a mode that is three times as wide as the other."""
    parts = dist.Normal(torch.tensor([-4.0, 4.0]), torch.tensor([0.2, 0.6]))
    prior = dist.MixtureSameFamily(dist.Categorical(torch.tensor([1 - share, share])), parts)
    return lambda: pyro.sample("z", prior)


def two_modes(share: float, seed: int) -> float:
    pyro.set_rng_seed(seed)
    model = two_modes_model(share)
    return (guide_draws(model, methods.ours(model)[0], ("z",))["z"] > 0).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="", help="run the jobs whose names start with this")
    options = parser.parse_args()
    os.environ["PJRT_NPROC"] = "8"  # With two threads, Pathfinder's linear algebra can deadlock.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    methods.ours(two_modes_model(0.5))  # Imports and first calls are no part of any timing.
    usual = posteriordb_cases(options.data) | own_cases()
    jobs: dict[str, Any] = {
        f"rivals/{name}": partial(rivals, name, case) for name, case in usual.items()
    }
    jobs |= {f"jax/{name}": partial(jax_rivals, name, case) for name, case in usual.items()}
    for seed in range(SEEDS):
        for name, case in (usual | hard_cases()).items():
            jobs[f"ours/{name}/{seed}"] = partial(our_fit, name, case, seed)
        jobs |= {
            f"modes/{share}/{seed}": partial(two_modes, share, seed)
            for share in (0.1, 0.3, 0.5, 0.8)
        }
    jobs |= {f"scale/{name}": partial(scale.measure, name) for name in scale.SIZES} | {"gap": gap}
    Results("posteriors").ensure_all(
        {k: job for k, job in jobs.items() if k.startswith(options.only)}
    )


if __name__ == "__main__":
    main()
