"""Reference quantiles, and the distance to them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine

from ..results import SCRATCH, lock
from .models import Case, numpyro_backend

LEVELS = np.linspace(0.0025, 0.9975, 200)
Draws = Mapping[str, Any]
Reference = tuple[np.ndarray, np.ndarray]
"""Each scalar's quantiles [200, n] and standard deviation."""


def columns(draws: Draws, sites: tuple[str, ...]) -> np.ndarray:
    return np.concatenate([np.reshape(np.asarray(draws[s]), (len(draws[s]), -1)) for s in sites], 1)


def distance(draws: Draws, case: Case, reference: Reference) -> float:
    """The worst scalar's mean gap between quantiles, in the reference's deviations."""
    quantiles = np.quantile(columns(draws, case.sites), LEVELS, axis=0)
    gaps = abs(quantiles - reference[0]).mean(0) / reference[1]
    return float(np.nan_to_num(gaps, nan=np.inf).max())


def numpyro_nuts(
    model: Callable[[], None], seed: int, warmup: int, count: int, **options: Any
) -> Draws:
    import jax
    from numpyro.infer import MCMC, NUTS

    mcmc = MCMC(NUTS(model, **options), num_warmup=warmup, num_samples=count, progress_bar=False)
    mcmc.run(jax.random.key(seed))
    return {name: np.asarray(value) for name, value in mcmc.get_samples().items()}


def reference_of(name: str, case: Case, count: int = 20_000, accept: float = 0.95) -> Reference:
    """posteriordb's, or else exact or from NumPyro's NUTS, kept for next time."""
    if case.reference is not None:
        own = list(case.reference.values())
        return np.array([parameter["quantiles"] for parameter in own]).T, np.array(
            [parameter["sd"] for parameter in own]
        )
    path = SCRATCH / "references" / f"{name}.npz"
    with lock(str(path)):
        if not path.exists():
            model = (case.easy or case.build)(numpyro_backend())
            nuts = partial(numpyro_nuts, model, 100, 1000, count, target_accept_prob=accept)
            by_site = dict((case.exact or nuts)())
            if case.labels is not None:
                shuffle = np.random.default_rng(0).permuted
                by_site[case.labels] = shuffle(by_site[case.labels], axis=1)
            draws = columns(by_site, case.sites)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, np.quantile(draws, LEVELS, axis=0), draws.std(0))
    return tuple(np.load(path).values())


@torch.no_grad()
def with_deterministic(model: Callable[[], None], latents: Draws, sites: tuple[str, ...]) -> Draws:
    def run(values: Draws) -> Draws:
        nodes = poutine.trace(poutine.condition(model, values)).get_trace().nodes
        return {site: nodes[site]["value"] for site in sites}

    with pyro.validation_enabled(False):
        return torch.func.vmap(run)(dict(latents))


@torch.no_grad()
def guide_draws(
    model: Callable[[], None], guide: Any, sites: tuple[str, ...], count: int = 10_000
) -> Draws:
    shapes = {name: value.shape for name, value in guide().items()}
    with pyro.plate("draws", count, dim=-2):
        latents = {name: value.reshape(count, *shapes[name]) for name, value in guide().items()}
    return with_deterministic(model, latents, sites)
