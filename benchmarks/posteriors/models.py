"""Models with reference draws, written once for Pyro and NumPyro.

Each builder takes a ``Backend`` and its data, and returns a model without arguments.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

Data = dict[str, Any]
Model = Callable[[], None]


@dataclass(frozen=True)
class Backend:
    """``ppl`` has sample, plate and the like; ``scan`` gives the states of a recursion."""

    ppl: ModuleType
    dist: ModuleType
    xp: ModuleType
    scan: Callable[..., Any]

    def array(self, values: Any) -> Any:
        return self.xp.asarray(np.asarray(values, dtype=np.float32))

    def flat(self, name: str, size: int | None = None, support: str = "real") -> Any:
        shape = () if size is None else (size,)
        constraint = getattr(self.dist.constraints, support)
        return self.ppl.sample(name, self.dist.ImproperUniform(constraint, (), shape))

    def observe(self, distribution: Any, y: Any) -> None:
        with self.ppl.plate("rows", len(y)):
            self.ppl.sample("obs", distribution, obs=y)


def pyro_backend() -> Backend:
    import pyro
    import pyro.distributions as dist
    import torch

    def scan(step: Callable[..., Any], first: Any, inputs: Any) -> Any:
        states = [first]
        for row in inputs.unbind():
            states.append(step(states[-1], row))
        return torch.stack(states)

    return Backend(pyro, dist, torch, scan)


def numpyro_backend() -> Backend:
    import jax
    import numpyro
    import numpyro.distributions as dist

    def scan(step: Callable[..., Any], first: Any, inputs: Any) -> Any:
        first = first.astype(step(first, inputs[0]).dtype)
        rest = jax.lax.scan(lambda state, row: (step(state, row),) * 2, first, inputs)[1]
        return jax.numpy.concatenate([first[None], rest])

    return Backend(numpyro, dist, jax.numpy, scan)


def normals(b: Backend, name: str, *shape: int, scale: float = 1.0) -> Any:
    return b.ppl.sample(name, b.dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def positive(b: Backend, name: str, scale: float = 1.0) -> Any:
    return b.ppl.sample(name, b.dist.HalfNormal(scale))


def regression(b: Backend, columns: list[Any], target: Any) -> Model:
    x, y = b.array(np.stack([np.ones(len(target)), *columns], 1)), b.array(target)
    return lambda: b.observe(
        b.dist.Normal(x @ b.flat("beta", x.shape[1]), b.flat("sigma", None, "positive")), y
    )


def earn_height(b: Backend, d: Data) -> Model:
    return regression(b, [d["height"]], d["earn"])


def logearn_interaction(b: Backend, d: Data) -> Model:
    return regression(b, [d["height"], d["male"], d["height"] * d["male"]], np.log(d["earn"]))


def nes(b: Backend, d: Data) -> Model:
    ages = [d["age_discrete"] == age for age in (2, 3, 4)]
    columns = [d["real_ideo"], d["race_adj"], *ages, d["educ1"], d["gender"], d["income"]]
    return regression(b, columns, d["partyid7"])


def garch11(b: Backend, d: Data) -> Model:
    y, first = b.array(d["y"]), b.array(d["sigma1"] ** 2)

    def model() -> None:
        mu, alpha0 = b.flat("mu"), b.flat("alpha0", None, "positive")
        shares = b.ppl.sample("shares", b.dist.Dirichlet(b.xp.ones(3)))  # Flat on the triangle.
        alpha1, beta1 = (
            b.ppl.deterministic("alpha1", shares[0]),
            b.ppl.deterministic("beta1", shares[1]),
        )
        shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
        variance = b.scan(lambda last, shock: shock + beta1 * last, first, shocks)
        b.observe(b.dist.Normal(mu, b.xp.sqrt(variance)), y)

    return model


def arma11(b: Backend, d: Data) -> Model:
    y = b.array(d["y"])

    def model() -> None:
        mu = b.ppl.sample("mu", b.dist.Normal(0.0, 10.0))
        phi, theta = (b.ppl.sample(name, b.dist.Normal(0.0, 2.0)) for name in ("phi", "theta"))
        sigma = b.ppl.sample("sigma", b.dist.HalfCauchy(2.5))
        errors = b.scan(
            lambda last, gap: gap - theta * last, y[0] - mu - phi * mu, y[1:] - mu - phi * y[:-1]
        )
        b.observe(b.dist.Normal(y - errors, sigma), y)

    return model


def low_dim_gauss_mix(b: Backend, d: Data) -> Model:
    y = b.array(d["y"])

    def model() -> None:
        mu = b.flat("mu", 2, "ordered_vector")
        b.ppl.factor("prior", b.dist.Normal(0.0, 2.0).log_prob(mu).sum())
        sigma = b.ppl.sample("sigma", b.dist.HalfNormal(2.0).expand([2]).to_event(1))
        theta = b.ppl.sample("theta", b.dist.Beta(5.0, 5.0))
        shares = b.dist.Categorical(probs=b.xp.stack([theta, 1 - theta]))
        b.observe(b.dist.MixtureSameFamily(shares, b.dist.Normal(mu, sigma)), y)

    return model


def gp_regr(b: Backend, d: Data) -> Model:
    gaps, y = b.array((d["x"][:, None] - d["x"]) ** 2), b.array(d["y"])

    def model() -> None:
        rho = b.ppl.sample("rho", b.dist.Gamma(25.0, 4.0))
        alpha = b.ppl.sample("alpha", b.dist.HalfNormal(2.0))
        sigma = b.ppl.sample("sigma", b.dist.HalfNormal(1.0))
        covariance = alpha**2 * b.xp.exp(-gaps / (2 * rho**2)) + sigma * b.xp.eye(len(y))
        b.ppl.sample("obs", b.dist.MultivariateNormal(0 * y, covariance), obs=y)

    return model


def effects(b: Backend, name: str, loc: Any, scale: Any, size: int, centred: bool) -> Any:
    with b.ppl.plate(f"{name}_groups", size):
        if centred:
            return b.ppl.sample(name, b.dist.Normal(loc, scale))
        return b.ppl.deterministic(
            name, loc + scale * b.ppl.sample(f"{name}_z", b.dist.Normal(0.0, 1.0))
        )


def eight_schools(b: Backend, d: Data, centred: bool = False) -> Model:
    y, sigma = b.array(d["y"]), b.array(d["sigma"])

    def model() -> None:
        mu, tau = (
            b.ppl.sample("mu", b.dist.Normal(0.0, 5.0)),
            b.ppl.sample("tau", b.dist.HalfCauchy(5.0)),
        )
        b.observe(b.dist.Normal(effects(b, "theta", mu, tau, 8, centred), sigma), y)

    return model


def grouped(b: Backend, d: Data, centred: bool = False, batch: int | None = None) -> Model:
    """A varying intercept, for a normal or a binary target."""
    x, y, group = b.array(d["x"]), b.array(d["y"]), b.xp.asarray(d["group"])

    def model() -> None:
        mu = b.ppl.sample("mu", b.dist.Normal(0.0, 5.0))
        tau = b.ppl.sample("tau", b.dist.HalfNormal(2.0))
        beta = b.ppl.sample("beta", b.dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
        a = effects(b, "a", mu, tau, d["groups"], centred)
        sigma = None if d["binary"] else b.ppl.sample("sigma", b.dist.HalfNormal(2.0))
        with b.ppl.plate("rows", len(y), subsample_size=batch) as rows:
            rows = rows if batch else slice(None)
            f = a[group[rows]] + x[rows] @ beta
            noise = b.dist.Bernoulli(logits=f) if d["binary"] else b.dist.Normal(f, sigma)
            b.ppl.sample("obs", noise, obs=y[rows])

    return model


def grouped_data(
    groups: int, rows: int, *, binary: bool = False, tau: float = 0.6, seed: int = 0
) -> Data:
    random = np.random.default_rng(seed)
    x, group = random.normal(size=(rows, 2)) + 1, random.integers(groups, size=rows)
    f = 1 + tau * random.normal(size=groups)[group] + x @ [0.5, -1]
    y = f + random.logistic(size=rows) > 0 if binary else f + random.normal(size=rows)
    return {"x": x, "y": y, "group": group, "groups": groups, "binary": binary}


def logistic(b: Backend, d: Data) -> Model:
    x, y = b.array(d["x"]), b.array(d["y"])
    prior = b.dist.Normal(0.0, d["scale"]).expand([x.shape[1]]).to_event(1)
    return lambda: b.observe(b.dist.Bernoulli(logits=x @ b.ppl.sample("w", prior)), y)


def breast_cancer() -> Data:
    """Wolberg, Street and Mangasarian's Wisconsin data, as scikit-learn ships them."""
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    return {"x": np.c_[(x - x.mean(0)) / x.std(0), np.ones(len(x))], "y": y, "scale": 1.0}


def conjugate(b: Backend, d: Data) -> Model:
    x, y = b.array(d["x"]), b.array(d["y"])
    prior = b.dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1)
    return lambda: b.observe(b.dist.Normal(x @ b.ppl.sample("w", prior), 1.0), y)


def correlated_data(rows: int, size: int, *, binary: bool = False, scale: float = 1.0) -> Data:
    """Predictors whose correlation is 0.8 to the power of their distance."""
    random, index = np.random.default_rng(0), np.arange(size)
    x = random.multivariate_normal(np.zeros(size), 0.8 ** abs(index - index[:, None]), rows)
    f = x @ random.normal(size=size)
    y = f + random.logistic(size=rows) > 0 if binary else f + random.normal(size=rows)
    return {"x": x, "y": y, "scale": scale}


def funnel(b: Backend, _: Data, centred: bool = False, hidden: bool = False) -> Model:
    """Neal's. With ``hidden``, the prior of x is a factor, which tells nothing of its form."""

    def model() -> None:
        scale = b.xp.exp(b.ppl.sample("v", b.dist.Normal(0.0, 3.0)) / 2)
        if hidden:
            b.ppl.factor("prior", b.dist.Normal(0.0, scale).log_prob(b.flat("x", 9)).sum())
        else:
            effects(b, "x", 0.0, scale, 9, centred)

    return model


def banana(b: Backend, _: Data, centred: bool = False) -> Model:
    return lambda: effects(b, "b", b.ppl.sample("a", b.dist.Normal(0.0, 1.0)) ** 2, 0.3, 1, centred)


def horseshoe(b: Backend, d: Data) -> Model:
    x, y = b.array(d["x"]), b.array(d["y"])

    def model() -> None:
        tau, sigma = (b.ppl.sample(name, b.dist.HalfCauchy(1.0)) for name in ("tau", "sigma"))
        local = b.ppl.sample("local", b.dist.HalfCauchy(1.0).expand([x.shape[1]]).to_event(1))
        b.observe(b.dist.Normal(x @ effects(b, "w", 0.0, tau * local, x.shape[1], False), sigma), y)

    return model


def latent_gp(b: Backend, d: Data) -> Model:
    gaps, y = b.array((d["x"][:, None] - d["x"]) ** 2), b.array(d["y"])

    def model() -> None:
        rho = b.ppl.sample("rho", b.dist.Gamma(10.0, 5.0))
        alpha = b.ppl.sample("alpha", b.dist.HalfNormal(2.0))
        root = b.xp.linalg.cholesky(b.xp.exp(-gaps / (2 * rho**2)) + 1e-3 * b.xp.eye(len(y)))
        white = b.ppl.sample("white", b.dist.Normal(0.0, 1.0).expand([len(y)]).to_event(1))
        b.observe(b.dist.Poisson(b.xp.exp(b.ppl.deterministic("f", alpha * root @ white))), y)

    return model


@dataclass(frozen=True)
class Case:
    """``easy`` is the same posterior in the form that suits NUTS, which gives the reference.

    ``labels`` names a site whose entries may come in any order.
    ``exact`` gives draws in place of NUTS.
    """

    build: Callable[[Backend], Model]
    sites: tuple[str, ...]
    easy: Callable[[Backend], Model] | None = None
    reference: dict[str, Any] | None = None
    labels: str | None = None
    exact: Callable[[], dict[str, np.ndarray]] | None = None


def case(builder: Callable[..., Any], data: Data, sites: str, **options: Any) -> Case:
    return Case(
        lambda b: builder(b, data, **options), tuple(sites.split()), lambda b: builder(b, data)
    )


def own_cases() -> dict[str, Case]:
    cases = {
        "conjugate": case(conjugate, correlated_data(400, 8), "w"),
        "logistic, breast cancer": case(logistic, breast_cancer(), "w"),
    }
    for name, data in {
        "hierarchical": grouped_data(30, 150),
        "hierarchical logistic": grouped_data(20, 300, binary=True),
    }.items():
        sites = "mu tau beta a" + " sigma" * (not data["binary"])
        cases[f"{name}, centred"] = case(grouped, data, sites, centred=True)
        cases[f"{name}, non-centred"] = case(grouped, data, sites)
    many = grouped_data(20, 2000)
    return cases | {
        "hierarchical, minibatches": case(grouped, many, "mu tau beta a sigma", batch=64)
    }


def hard_cases() -> dict[str, Case]:
    """Shapes that a mixture of Gaussians finds hard."""
    random = np.random.default_rng(1)
    sparse = {
        "x": (x := random.normal(size=(60, 12))),
        "y": 2 * x[:, 0] - x[:, 1] + random.normal(size=60),
    }
    counts = {"x": (t := np.linspace(0, 10, 30)), "y": random.poisson(np.exp(1 + np.sin(t)))}
    return {
        "funnel, as a factor": case(funnel, {}, "v x", hidden=True),
        "banana": case(banana, {}, "a b", centred=True),
        "horseshoe": case(horseshoe, sparse, "w tau sigma"),
        "latent GP": case(latent_gp, counts, "rho alpha f"),
    }


def posteriordb_cases(folder: Path) -> dict[str, Case]:
    builders = [earn_height, logearn_interaction, nes, garch11, arma11, low_dim_gauss_mix, gp_regr]
    named = {builder.__name__: builder for builder in builders} | {
        "eight_schools_noncentered": eight_schools
    }
    cases = {}
    for name, builder in named.items():
        content = json.loads((folder / f"{name}.json").read_text())
        data, reference = (
            {k: np.asarray(v) for k, v in content["data"].items()},
            content["reference"],
        )
        sites = tuple(dict.fromkeys(key.partition("[")[0] for key in reference))
        cases[name] = Case(lambda b, f=builder, d=data: f(b, d), sites, reference=reference)
    cases["eight schools, centred"] = Case(
        lambda b: eight_schools(b, data, True), sites, reference=reference
    )
    return cases
