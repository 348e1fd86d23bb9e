"""Each method's draws for one model, and the seconds that it took to be able to give them."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_feasible
from pyro.infer.mcmc.util import initialize_model

from pyro_empatch import EnsemblePatchGuide, fit

from .models import numpyro_backend
from .reference import Draws, numpyro_nuts

Model = Callable[[], None]
COUNT, PATIENCE = 10_000, 60


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def ours(model: Model) -> tuple[EnsemblePatchGuide, float]:
    guide = EnsemblePatchGuide.posterior(model)
    with warnings.catch_warnings(action="ignore"):
        return guide, timed(lambda: fit(model, guide))[1]


def started(site: dict[str, Any]) -> torch.Tensor:
    """Zero in unconstrained space, also for a flat prior, which Pyro's strategies try to sample."""
    prior = site["fn"]
    if isinstance(prior, dist.ImproperUniform):
        return torch.distributions.biject_to(prior.support)(torch.zeros(prior.shape()))
    return init_to_feasible(site)


def pyro_nuts(model: Model, size: int) -> tuple[Draws | None, float]:
    """500 + 1,000 draws, or None if too slow. Up to 12 latents, its mass matrix is dense."""
    start = time.perf_counter()

    def watch(*_: Any) -> None:
        if time.perf_counter() - start > PATIENCE:
            raise TimeoutError

    kernel = NUTS(model, full_mass=size <= 12, init_strategy=started, max_plate_nesting=1)
    mcmc = MCMC(kernel, 1000, 500, hook_fn=watch, disable_progbar=True)
    try:
        mcmc.run()
    except TimeoutError:
        return None, time.perf_counter() - start
    return mcmc.get_samples(), time.perf_counter() - start


def autoguide(kind: type, model: Model, known: Draws) -> Draws:
    """More help than tuning could give: the latents are whitened by ``known`` posterior draws.

    ``AutoNormal`` gets their means and deviations, and the other their correlations too. It then
    takes 300 steps of 64 particles, at a rate that falls from 0.05 to 0.001.
    """
    _, _, transforms, _ = initialize_model(model, init_strategy=started, max_plate_nesting=1)
    free = {name: transforms[name](value) for name, value in known.items()}
    flat = torch.cat(
        [value.flatten(1) if value.dim() > 1 else value[:, None] for value in free.values()], 1
    )

    correlated = torch.linalg.cholesky(flat.double().T.cov()).float()
    root = flat.std(0).diag() if kind is AutoNormal else correlated

    def latents(u: torch.Tensor) -> Draws:
        parts = (flat.mean(0) + u @ root.T).split([v[0].numel() for v in free.values()], 1)
        return {
            k: part.reshape(-1, *free[k].shape[1:]) for k, part in zip(free, parts, strict=True)
        }

    def potential(point: Draws) -> torch.Tensor:
        values = {name: transforms[name].inv(z) for name, z in point.items()}
        trace = pyro.poutine.trace(pyro.poutine.condition(model, values)).get_trace()
        terms = [transforms[k].log_abs_det_jacobian(values[k], z).sum() for k, z in point.items()]
        return sum(terms) - trace.log_prob_sum()

    def standardised() -> None:
        u = pyro.sample("u", dist.Normal(torch.zeros(flat.shape[1]), 1).to_event(1).mask(False))
        energy = torch.func.vmap(pyro.poutine.block(potential))(latents(u.reshape(-1, u.shape[-1])))
        pyro.factor("density", -energy.reshape(u.shape[:-1]))

    pyro.clear_param_store()
    guide = kind(standardised, init_loc_fn=init_to_feasible, init_scale=0.5)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.02 ** (1 / 300), "clip_norm": 1e3})
    svi = SVI(standardised, guide, optimizer, Trace_ELBO(64, 1, vectorize_particles=True))
    with pyro.validation_enabled(False):
        guide()
        for _ in range(300):
            svi.step()
    with torch.no_grad(), pyro.plate("draws", COUNT):
        return {name: transforms[name].inv(value) for name, value in latents(guide()["u"]).items()}


def jax_nuts(build: Callable[[Any], Model], size: int) -> tuple[Draws, float]:
    """As many draws as Pyro's. The time includes compiling."""
    return timed(
        lambda: numpyro_nuts(build(numpyro_backend()), 0, 500, 1000, dense_mass=size <= 12)
    )


def pathfinder(build: Callable[[Any], Model]) -> tuple[Draws, float]:
    """BlackJAX's, in double precision: four paths, resampled by truncated importance weights."""
    import blackjax
    import jax
    from numpyro.infer.util import initialize_model as initialize

    def work() -> Draws:
        keys = jax.random.split(jax.random.key(0), 4)
        start, potential, constrain, _ = initialize(keys, build(numpyro_backend()))
        find = jax.jit(
            lambda key, z: blackjax.pathfinder.approximate(
                key, lambda z: -potential(z), z, maxiter=200
            )[0]
        )
        starts = [jax.tree.map(lambda z, i=i: z[i], start.z) for i in range(len(keys))]
        paths = [jax.block_until_ready(find(*pair)) for pair in zip(keys, starts, strict=True)]
        draws = [blackjax.pathfinder.sample(*pair, COUNT) for pair in zip(keys, paths, strict=True)]
        z, log_q = jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), *draws)
        log_weights = jax.numpy.nan_to_num(-jax.vmap(potential)(z) - log_q, nan=-1e300)
        weights = jax.nn.softmax(log_weights).clip(max=len(log_q) ** -0.5)
        picks = jax.random.choice(keys[0], len(log_q), (COUNT,), p=weights / weights.sum())
        return jax.device_get(jax.vmap(constrain)(jax.tree.map(lambda own: own[picks], z)))

    with jax.enable_x64():
        return timed(work)
