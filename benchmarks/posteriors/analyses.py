"""Models of the kinds that analysts write, on simulated data, and a few notorious shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import unseen
from .models import Backend, Case, Model, effects, hard_cases, normals, positive

UNSEEN = tuple(builder.__name__.replace("_", " ") for builder in unseen.SITES)
"""The constants of the chains and of the verdict were chosen with all the others in view."""


def splines(b: Backend, random: np.random.Generator) -> Model:
    from scipy.interpolate import BSpline

    x = np.sort(random.uniform(size=200))
    basis = b.array(BSpline.design_matrix(x, np.arange(-3, 31) / 27, 3).toarray())
    y = b.array(np.sin(8 * x) + 0.3 * random.normal(size=200))

    def model() -> None:
        steps = effects(b, "steps", 0.0, positive(b, "tau"), 30, False)
        f = normals(b, "mu", scale=2.0) + basis @ b.xp.cumsum(steps, 0)
        b.observe(b.dist.Normal(f, positive(b, "sigma")), y)

    return model


def crossed_factors(b: Backend, random: np.random.Generator) -> Model:
    sizes, scales = (4, 6, 12, 22, 40), (0.8, 0.1, 0.5, 0.3, 0.6)
    levels = [random.integers(size, size=800) for size in sizes]
    f = sum(s * random.normal(size=n)[i] for n, s, i in zip(sizes, scales, levels, strict=True))
    y, levels = b.array(f + random.logistic(size=800) > 0), [b.xp.asarray(i) for i in levels]

    def model() -> None:
        f = normals(b, "mu", scale=2.0)
        for k, (size, level) in enumerate(zip(sizes, levels, strict=True)):
            f = f + effects(b, f"a{k}", 0.0, positive(b, f"tau{k}"), size, False)[level]
        b.observe(b.dist.Bernoulli(logits=f), y)

    return model


def item_responses(b: Backend, random: np.random.Generator) -> Model:
    f = random.lognormal(0, 0.3, 20) * (random.normal(size=(100, 1)) - random.normal(size=20))
    y = b.array((f + random.logistic(size=f.shape) > 0).ravel())

    def model() -> None:
        slope = b.xp.exp(effects(b, "log_slope", 0.0, positive(b, "tau_slope", 0.5), 20, False))
        hardness = effects(b, "hardness", normals(b, "mu"), positive(b, "tau", 2.0), 20, True)
        logits = slope * (normals(b, "ability", 100)[:, None] - hardness)
        b.observe(b.dist.Bernoulli(logits=logits.reshape(-1)), y)

    return model


def correlated_slopes(b: Backend, random: np.random.Generator) -> Model:
    group, x = np.arange(480) % 80, random.normal(size=480)
    true = random.multivariate_normal([1, 0.5], [[1, 0.3], [0.3, 0.25]], 80)[group]
    y = b.array(true[:, 0] + true[:, 1] * x + random.normal(size=480))
    group, x = b.xp.asarray(group), b.array(x)

    def model() -> None:
        root, beta = (
            b.ppl.sample("root", b.dist.LKJCholesky(2, 2.0)),
            normals(b, "beta", 2, scale=3.0),
        )
        tau = b.ppl.sample("tau", b.dist.HalfNormal(2.0).expand([2]).to_event(1))
        b.ppl.deterministic("rho", root[1, 0])
        both = b.ppl.deterministic("both", beta + tau * (normals(b, "z", 80, 2) @ root.T))
        b.observe(b.dist.Normal(both[group, 0] + both[group, 1] * x, positive(b, "sigma")), y)

    return model


def spatial_field(b: Backend, random: np.random.Generator) -> Model:
    """Besag, York and Mollié's, on a grid of 10 by 10."""
    rows, columns = np.indices((10, 10)) / 3
    rate = np.exp(1.5 + 0.6 * np.sin(rows) * np.cos(columns) + 0.2 * random.normal(size=(10, 10)))
    y = b.array(random.poisson(rate).ravel())

    def model() -> None:
        field = normals(b, "field", 10, 10, scale=3.0)
        rough = ((field[1:] - field[:-1]) ** 2).sum() + ((field[:, 1:] - field[:, :-1]) ** 2).sum()
        b.ppl.factor("smooth", -rough / 2)
        f = normals(b, "mu", scale=3.0) + positive(b, "tau_field") * field.reshape(-1)
        b.observe(
            b.dist.Poisson(b.xp.exp(f + effects(b, "noise", 0.0, positive(b, "tau"), 100, False))),
            y,
        )

    return model


def local_level(b: Backend, random: np.random.Generator) -> Model:
    y = b.array(np.cumsum(0.3 * random.normal(size=200)) + random.normal(size=200))

    def model() -> None:
        steps = effects(b, "steps", 0.0, positive(b, "tau"), 200, False)
        level = b.ppl.deterministic("level", normals(b, "mu", scale=3.0) + b.xp.cumsum(steps, 0))
        b.observe(b.dist.Normal(level, positive(b, "sigma", 2.0)), y)

    return model


def stochastic_volatility(b: Backend, random: np.random.Generator) -> Model:
    y = b.array(np.exp(np.cumsum(0.1 * random.normal(size=1000)) / 2) * random.standard_t(10, 1000))

    def model() -> None:
        steps = effects(b, "steps", 0.0, positive(b, "tau", 0.2), 1000, False)
        h = b.ppl.deterministic("h", normals(b, "mu", scale=2.0) + b.xp.cumsum(steps, 0))
        freedom = b.ppl.sample("nu", b.dist.Gamma(2.0, 0.1))
        b.observe(b.dist.StudentT(freedom, 0.0, b.xp.exp(h / 2)), y)

    return model


def counts_in_groups(b: Backend, random: np.random.Generator) -> Model:
    group, x = random.integers(25, size=150), random.normal(size=150)
    mean = np.exp(1 + 0.3 * random.normal(size=25)[group] + 0.5 * x)
    y, group, x = (
        b.array(random.poisson(random.gamma(4, mean / 4))),
        b.xp.asarray(group),
        b.array(x),
    )

    def model() -> None:
        a = effects(b, "a", normals(b, "mu", scale=3.0), positive(b, "tau"), 25, False)
        mean, shape = b.xp.exp(a[group] + normals(b, "beta") * x), positive(b, "shape", 10.0)
        b.observe(b.dist.GammaPoisson(shape, shape / mean), y)

    return model


def frailty(b: Backend, random: np.random.Generator) -> Model:
    """Weibull times in 40 clinics, of which a third are censored."""
    clinic, x = np.arange(200) % 40, random.normal(size=200)
    risk = random.gamma(3, 1 / 3, 40)[clinic] * np.exp(0.5 * x)
    times = (random.exponential(size=200) / risk) ** (1 / 1.5)
    ended, log_times = b.array(times < 1.2), b.array(np.log(np.minimum(times, 1.2)))
    clinic, x = b.xp.asarray(clinic), b.array(x)

    def model() -> None:
        power = b.ppl.sample("power", b.dist.LogNormal(0.0, 1.0))
        f = effects(b, "a", normals(b, "mu", scale=2.0), positive(b, "tau"), 40, True)[clinic]
        f = f + normals(b, "beta") * x + power * log_times
        with b.ppl.plate("rows", 200):
            b.ppl.factor("times", ended * (f + b.xp.log(power) - log_times) - b.xp.exp(f))

    return model


def measurement_error(b: Backend, random: np.random.Generator) -> Model:
    true = random.normal(size=80)
    seen, y = (b.array(f + 0.5 * random.normal(size=80)) for f in (true, 1 + 0.8 * true))

    def model() -> None:
        x = effects(b, "x", normals(b, "mu"), positive(b, "tau", 2.0), 80, True)
        with b.ppl.plate("readings", 80):
            b.ppl.sample("seen", b.dist.Normal(x, 0.5), obs=seen)
        f = normals(b, "alpha", scale=2.0) + normals(b, "beta", scale=2.0) * x
        b.observe(b.dist.Normal(f, b.ppl.sample("sigma", b.dist.Gamma(4.0, 6.0))), y)

    return model


def ratings(b: Backend, random: np.random.Generator) -> Model:
    """Grades from 1 to 5 by 30 raters, through ordered thresholds."""
    rater, x = np.arange(300) % 30, random.normal(size=300)
    f = x + 0.5 * random.normal(size=30)[rater] + random.logistic(size=300)
    grade = b.array(np.eye(5)[np.digitize(f, [-2, -0.5, 0.5, 2.5])])
    rater, x = b.xp.asarray(rater), b.array(x)

    def model() -> None:
        gaps = b.ppl.sample("gaps", b.dist.LogNormal(0.0, 1.0).expand([4]).to_event(1))
        cuts = b.ppl.deterministic("cuts", normals(b, "mu", scale=3.0) + b.xp.cumsum(gaps, 0))
        f = effects(b, "a", 0.0, positive(b, "tau"), 30, False)[rater] + normals(b, "beta") * x
        below = 1 / (1 + b.xp.exp(f[:, None] - cuts))
        chance = grade[:, 4] + (below * (grade[:, :4] - grade[:, 1:])).sum(1)
        with b.ppl.plate("rows", 300):
            b.ppl.factor("grades", b.xp.log(chance))

    return model


def mixture(b: Backend, random: np.random.Generator) -> Model:
    """Two overlapping normals, whose means are in order."""
    y = b.array(np.r_[random.normal(-1, 0.7, 90), random.normal(1.2, 1, 60)])

    def model() -> None:
        low, share = normals(b, "low", scale=2.0), b.ppl.sample("share", b.dist.Beta(3.0, 3.0))
        high = low + b.ppl.sample("gap", b.dist.Gamma(3.0, 1.5))
        scale = b.ppl.sample("scale", b.dist.LogNormal(0.0, 0.5).expand([2]).to_event(1))
        first = b.xp.log(share) + b.dist.Normal(low, scale[0]).log_prob(y)
        second = b.xp.log1p(-share) + b.dist.Normal(high, scale[1]).log_prob(y)
        with b.ppl.plate("rows", 150):
            b.ppl.factor("mixed", b.xp.logaddexp(first, second))

    return model


def walk_volatility(b: Backend, random: np.random.Generator, centred: bool = True) -> Model:
    """The walk itself is the latent, where ``stochastic_volatility`` has its standardised steps."""
    y = b.array(np.exp(np.cumsum(0.08 * random.normal(size=1000))) * random.standard_t(8, 1000))

    def model() -> None:
        tau = b.ppl.sample("tau", b.dist.Exponential(20.0))
        if centred:
            h = b.flat("h", 1000)
            steps = b.xp.concatenate([h[:1], h[1:] - h[:-1]])
            b.ppl.factor("walk", b.dist.Normal(0.0, tau).log_prob(steps).sum())
        else:
            h = b.ppl.deterministic("h", tau * b.xp.cumsum(normals(b, "steps", 1000), 0))
        freedom = b.ppl.sample("nu", b.dist.Gamma(2.0, 0.1))
        b.observe(b.dist.StudentT(freedom, 0.0, b.xp.exp(h)), y)

    return model


def wave_data(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    times = np.sort(random.uniform(0, 60, 40))
    return times, np.sin(2.2 * times + 1) + 0.5 * random.normal(size=40)


def wave(b: Backend, random: np.random.Generator) -> Model:
    """The frequency has dozens of local modes, and nearly all of its mass in one."""
    times, y = map(b.array, wave_data(random))

    def model() -> None:
        angle = b.ppl.sample("frequency", b.dist.Uniform(0.0, 3.0)) * times
        weights = normals(b, "weights", 2)
        f = weights[0] * b.xp.sin(angle) + weights[1] * b.xp.cos(angle)
        b.observe(b.dist.Normal(f, positive(b, "sigma")), y)

    return model


def exact_wave(count: int = 400_000) -> dict[str, np.ndarray]:
    """Draws from a fine grid of the frequency and the noise. The weights are then normal."""
    times, y = wave_data(random := np.random.default_rng(3))
    frequency, sigma = np.linspace(0, 3, 12_001)[1:], np.linspace(0.2, 1.6, 281)
    basis = np.stack([f(frequency[:, None] * times) for f in (np.sin, np.cos)], 1)
    noise = sigma[:, None, None, None] ** 2
    covariance = np.linalg.inv(basis @ basis.swapaxes(1, 2) / noise + np.eye(2))
    mean = covariance @ (pull := (basis @ y)[..., None] / noise)
    fit = np.linalg.slogdet(covariance)[1] + (mean * pull).sum((2, 3))
    log_prob = fit / 2 - (len(y) * np.log(sigma) + y @ y / sigma**2 / 2 + sigma**2 / 2)[:, None]
    shares = np.exp(log_prob - log_prob.max()).ravel()
    at = np.unravel_index(random.choice(len(shares), count, p=shares / shares.sum()), fit.shape)
    weights = mean[at] + np.linalg.cholesky(covariance[at]) @ random.normal(size=(count, 2, 1))
    return {"frequency": frequency[at[1]], "weights": weights[..., 0], "sigma": sigma[at[0]]}


def mixture_of_four(b: Backend, random: np.random.Generator) -> Model:
    """Nothing orders the centres, so there are 24 modes."""
    y = b.array(np.repeat([-6.0, -2, 2, 6], [10, 30, 15, 25]) + 0.6 * random.normal(size=80))

    def model() -> None:
        parts = b.dist.Normal(normals(b, "centres", 4, scale=5.0), positive(b, "sigma"))
        b.observe(b.dist.MixtureSameFamily(b.dist.Categorical(b.array([0.25] * 4)), parts), y)

    return model


def change_point(b: Backend, random: np.random.Generator) -> Model:
    """The day is summed out by hand, so that both libraries have one density."""
    y = b.array(random.poisson(np.repeat([3.0, 1.0], [40, 70])))

    def model() -> None:
        rates = b.ppl.sample("rates", b.dist.Exponential(0.3).expand([2]).to_event(1))
        early, late = (b.xp.cumsum(b.dist.Poisson(rates[i]).log_prob(y), 0) for i in range(2))
        by_day = early + late[-1] - late
        b.ppl.factor("days", by_day.max() + b.xp.log(b.xp.exp(by_day - by_day.max()).mean()))

    return model


def sparse_axis_gp(b: Backend, random: np.random.Generator) -> Model:
    """Eriksson and Jankowiak's (2021), where two of 30 inputs matter."""
    x = random.uniform(size=(50, 30))
    y = b.array(np.sin(5 * x[:, 0]) + 2 * x[:, 1] ** 2 + 0.1 * random.normal(size=50))
    gaps, eye = b.array((x[:, None] - x) ** 2), b.array(np.eye(50))

    def model() -> None:
        shrinkage = b.ppl.sample("shrinkage", b.dist.HalfCauchy(0.1))
        local = b.ppl.sample("local", b.dist.HalfCauchy(1.0).expand([30]).to_event(1))
        b.ppl.deterministic("log_relevance", b.xp.log(relevance := shrinkage * local))
        size = b.ppl.sample("size", b.dist.Gamma(2.0, 0.5))
        noise = b.ppl.sample("noise", b.dist.Gamma(2.0, 20.0)) + 1e-3
        root = b.xp.linalg.cholesky(size * b.xp.exp(-gaps @ relevance / 2) + noise * eye)
        mean = normals(b, "mu") + 0 * y
        b.ppl.sample("obs", b.dist.MultivariateNormal(mean, scale_tril=root), obs=y)

    return model


def simulated(builder: Callable[..., Model], **options: Any) -> Callable[[Backend], Model]:
    return lambda b: builder(b, np.random.default_rng(3), **options)


def multimodal_cases() -> dict[str, Case]:
    """One chain of NUTS cannot be their reference, unless its labels are shuffled."""
    return {
        "wave's frequency": Case(
            simulated(wave), ("frequency", "weights", "sigma"), exact=exact_wave
        ),
        "mixture of four": Case(simulated(mixture_of_four), ("centres", "sigma"), labels="centres"),
    }


def analysis_cases() -> dict[str, Case]:
    sites = {
        splines: "mu tau sigma steps",
        crossed_factors: "mu " + " ".join(f"tau{k} a{k}" for k in range(5)),
        item_responses: "mu tau tau_slope log_slope hardness ability",
        local_level: "tau sigma level",
        counts_in_groups: "mu tau beta shape a",
        mixture: "low gap share scale",
        correlated_slopes: "beta tau rho sigma both",
        spatial_field: "mu tau tau_field field noise",
        stochastic_volatility: "tau nu h",
        frailty: "mu tau beta power a",
        measurement_error: "mu tau alpha beta sigma x",
        ratings: "tau beta cuts a",
        change_point: "rates",
    }
    cases = {
        builder.__name__.replace("_", " "): Case(simulated(builder), tuple(names.split()))
        for builder, names in (sites | unseen.SITES).items()
    }
    steps = simulated(walk_volatility, centred=False)
    cases["random walk's volatility"] = Case(simulated(walk_volatility), ("tau", "nu", "h"), steps)
    relevant = ("log_relevance", "size", "noise", "mu")
    cases["sparse-axis GP"] = Case(simulated(sparse_axis_gp), relevant)
    cases |= hard_cases() | multimodal_cases()
    return dict(sorted(cases.items(), key=lambda pair: pair[0] in UNSEEN))
