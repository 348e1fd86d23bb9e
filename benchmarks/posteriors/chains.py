"""``sample`` beside NumPyro's NUTS, Pyro's and nutpie, and the guide under stock SVI."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from pyro_empatch import EnsemblePatchGuide, sample, to_arviz

from .models import Case, numpyro_backend, pyro_backend
from .reference import distance, guide_draws, reference_of, with_deterministic

ESS, WARM_UP, BLOCK, MOST_DRAWS = 1600, 500, 500, 50_000
TIMED_SECONDS = 3
clock = time.process_time


def our_chains(name: str, case: Case, seed: int) -> dict[str, Any]:
    model, start = case.build(pyro_backend()), clock()
    chains = sample(model, seed=seed, progress=False)
    seconds, draws = clock() - start, with_deterministic(model, chains.get_samples(), case.sites)
    return {
        "seconds": seconds,
        "latents": sum(means[0].numel() for means in chains.guide.components().values()),
        "distance": distance(draws, case, reference_of(name, case)),
        "converged": chains.converged,
    }


def on_two_cores(case: Case, seed: int) -> dict[str, float]:
    """The seconds on the clock with two of torch's threads, over those with one. Run it alone."""
    model, seconds = case.build(pyro_backend()), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        sample(model, seed=seed, progress=False)
        seconds.append(time.perf_counter() - start)
    return {"ratio": seconds[0] / seconds[1]}


def export_seconds(case: Case) -> dict[str, float]:
    """The seconds of ``sample``, and of ``to_arviz`` on its draws without and with the prior."""
    pyro.set_rng_seed(0)
    model, times = case.build(pyro_backend()), [clock()]
    chains = sample(model, progress=False)
    for prior in (False, True):
        times.append(clock())
        to_arviz(model, chains, prior=prior)
    seconds = np.diff([*times, clock()]).tolist()
    draws = chains.num_chains * chains.num_samples
    return dict(zip(("sample", "export", "with prior"), seconds, strict=True)) | {"draws": draws}


def least_ess(draws: np.ndarray) -> float:
    """ArviZ's bulk ESS of the worst column of one chain's ``draws``."""
    import arviz

    return min(float(arviz.ess(column[None])) for column in draws.T)


def until_enough(
    setup: float, setup_steps: int, blocks: Callable[[], tuple[np.ndarray, int]]
) -> dict[str, Any]:
    """The seconds and leapfrog steps at which one chain reaches the ESS, by interpolation.

    Measuring the ESS is free.
    """
    parts, seconds, steps, share = [], 0.0, 0, math.inf
    while len(parts) * BLOCK < MOST_DRAWS and share > 1:
        start = clock()
        draws, block_steps = blocks()
        seconds, steps = seconds + clock() - start, steps + block_steps
        parts.append(draws)
        if len(parts) in (2, 4, 6, 8, 12, 16, 24, 40, 64, 100):
            share = ESS / least_ess(np.concatenate(parts))
    return {
        "seconds": setup + seconds * min(share, 1),
        "steps": setup_steps + steps * min(share, 1),
        "reached": share <= 1,
    }


def compiled_density(case: Case) -> tuple[np.ndarray, Callable[..., Any]]:
    import jax
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model

    model_info = initialize_model(jax.random.key(0), case.build(numpyro_backend()))
    start, unravel = ravel_pytree(model_info.param_info.z)
    return start, lambda z: model_info.potential_fn(unravel(z))


def numpyro_seconds(case: Case) -> dict[str, Any]:
    """One chain with NumPyro's defaults. Its transition is compiled once, for warm-up and draws."""
    import jax
    from numpyro.infer.hmc import hmc

    jax.clear_caches()
    begin = clock()
    start, potential = compiled_density(case)
    initial, transition = hmc(potential, algo="NUTS")
    state = initial(start, WARM_UP, rng_key=jax.random.key(0))

    def advance(state: Any, _: None) -> tuple[Any, Any]:
        state = transition(state)
        return state, (state.z, state.num_steps)

    run = jax.jit(lambda state: jax.lax.scan(advance, state, length=BLOCK))

    def block() -> tuple[np.ndarray, int]:
        nonlocal state
        state, (draws, steps) = run(state)
        return np.asarray(draws), int(steps.sum())

    _, warm_up_steps = block()
    return until_enough(clock() - begin, warm_up_steps, block)


def pyro_step_seconds(case: Case) -> float | None:
    """The seconds of a leapfrog step of Pyro's NUTS, with or without its JIT, whichever is less."""
    seconds = min(_step_seconds(case, jit_compile) for jit_compile in (False, True))
    return seconds if seconds < math.inf else None  # It cannot start from an improper prior.


def _step_seconds(case: Case, jit_compile: bool) -> float:
    pyro.set_rng_seed(0)
    model, times = case.build(pyro_backend()), []
    kernel = NUTS(model, jit_compile=jit_compile, ignore_jit_warnings=True, max_tree_depth=6)
    with pyro.validation_enabled(False), suppress(RuntimeError):
        kernel.setup(WARM_UP)
        potential, params = kernel.potential_fn, kernel.initial_params
        kernel.potential_fn = lambda z: (times.append(clock()), potential(z))[1]
        while len(times) < 100 or times[-1] - times[20] < TIMED_SECONDS:
            params = kernel.sample(params)
    return float(np.diff(times[20:]).mean()) if len(times) >= 100 else math.inf


def nutpie_seconds(case: Case, count: int = 2000) -> dict[str, Any]:
    """One chain with nutpie's defaults, on the same JAX density, scaled to the draws it needs."""
    import jax
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    jax.clear_caches()
    begin = clock()
    start, potential = compiled_density(case)
    both = jax.jit(jax.value_and_grad(lambda z: -potential(z)))
    both(np.asarray(start))

    def density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = both(z.astype(np.float32))
        return float(value), np.asarray(gradient, np.float64)

    shape, setup = [(len(start),)], clock() - begin
    model = from_pyfunc(
        len(start),
        lambda: density,
        lambda *_: lambda z: {"z": z.copy()},
        [np.dtype(float)],
        shape,
        ["z"],
    )
    trace = nutpie.sample(model, draws=count, chains=1, cores=1, seed=0, progress_bar=False)
    steps = [
        float(trace[group]["n_steps"].sum()) for group in ("warmup_sample_stats", "sample_stats")
    ]
    share = (steps[0] + steps[1] * ESS / least_ess(trace["posterior"]["z"].values[0])) / sum(steps)
    return {"seconds": setup + (clock() - begin - setup) * share}


GUIDES = {
    "Ours": (EnsemblePatchGuide, 300),
    "AutoMultivariateNormal": (AutoMultivariateNormal, 3000),
    "AutoNormal": (AutoNormal, 3000),
}


def under_svi(name: str, case: Case, kind: str, lr: float, seed: int) -> float:
    """The distance after stock SVI, with a rate that falls to a tenth."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    (make, steps), model = GUIDES[kind], case.build(pyro_backend())
    steps *= 4 if kind == "Ours" and "minibatch" in name else 1
    optimizer = pyro.optim.ClippedAdam({"lr": lr, "lrd": 0.1 ** (1 / steps), "clip_norm": 1e6})
    svi = SVI(model, guide := make(model), optimizer, Trace_ELBO())
    with pyro.validation_enabled(False):
        for _ in range(steps):
            svi.step()
    whole = (case.easy or case.build)(pyro_backend()) if "minibatch" in name else model
    with torch.no_grad():
        return distance(guide_draws(whole, guide, case.sites, 4000), case, reference_of(name, case))
