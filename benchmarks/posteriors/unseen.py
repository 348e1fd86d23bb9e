"""Models that were written after the chains' constants were chosen, on simulated data."""

import numpy as np

from .models import Backend, Model, effects, normals, positive


def seasons(b: Backend, random: np.random.Generator) -> Model:
    """Ten years of months, with a trend whose slope drifts."""
    month, slope = np.arange(120) % 12, np.cumsum(0.02 * random.normal(size=120))
    y = b.array(np.cumsum(slope) + np.sin(month / 2) + 0.4 * random.normal(size=120))
    month = b.xp.asarray(month)

    def model() -> None:
        drift = effects(b, "drift", 0.0, positive(b, "tau", 0.1), 120, False)
        rise = b.xp.cumsum(normals(b, "slope", scale=0.3) + b.xp.cumsum(drift, 0), 0)
        trend = b.ppl.deterministic("trend", normals(b, "mu", scale=3.0) + rise)
        season = effects(b, "season", 0.0, positive(b, "tau_season"), 12, True)
        b.observe(b.dist.Normal(trend + season[month], positive(b, "sigma")), y)

    return model


def autoregressive_counts(b: Backend, random: np.random.Generator) -> Model:
    level = np.zeros(150)
    for day in range(1, 150):
        level[day] = 0.8 * level[day - 1] + 0.3 * random.normal()
    y = b.array(random.poisson(np.exp(1.5 + level)))

    def model() -> None:
        memory, tau = b.ppl.sample("memory", b.dist.Beta(4.0, 2.0)), positive(b, "tau")
        level = normals(b, "level", 150, scale=3.0)
        shocks = b.xp.concatenate([level[:1], level[1:] - memory * level[:-1]])
        b.ppl.factor("shocks", b.dist.Normal(0.0, tau).log_prob(shocks).sum())
        b.observe(b.dist.Poisson(b.xp.exp(normals(b, "mu", scale=3.0) + level)), y)

    return model


def ridge(b: Backend, random: np.random.Generator) -> Model:
    """Sixty correlated inputs and fifty rows, with a gamma prior on the weights' precision."""
    x = 0.8 * random.normal(size=(50, 5)) @ random.normal(size=(5, 60)) / 5**0.5
    x += 0.6 * random.normal(size=(50, 60))
    x, y = b.array(x), b.array(x @ random.normal(0, 0.2, 60) + random.normal(size=50))

    def model() -> None:
        precision = b.ppl.sample("precision", b.dist.Gamma(2.0, 0.1))
        f = x @ effects(b, "w", 0.0, precision**-0.5, 60, True)
        b.observe(b.dist.Normal(f, b.ppl.sample("sigma", b.dist.Gamma(4.0, 4.0))), y)

    return model


def league(b: Backend, random: np.random.Generator) -> Model:
    """Twenty teams, which all meet at home and away."""
    home, away = np.nonzero(1 - np.eye(20))
    attack, defence = random.normal(0, [[0.3], [0.2]], (2, 20))
    rates = np.r_[0.3 + attack[home] - defence[away], attack[away] - defence[home]]
    y, at_home = b.array(random.poisson(np.exp(rates))), b.array(np.repeat([1, 0], 380))
    scorer, keeper = b.xp.asarray(np.r_[home, away]), b.xp.asarray(np.r_[away, home])

    def model() -> None:
        attack = effects(b, "attack", 0.0, positive(b, "tau_attack"), 20, False)
        defence = effects(b, "defence", 0.0, positive(b, "tau_defence"), 20, False)
        f = normals(b, "mu") + normals(b, "home") * at_home + attack[scorer] - defence[keeper]
        b.observe(b.dist.Poisson(b.xp.exp(f)), y)

    return model


def nested_classes(b: Backend, random: np.random.Generator) -> Model:
    """Five pupils in each of 60 classes, in 15 schools."""
    room, school = np.arange(300) // 5, np.arange(60) // 4
    means = 0.5 * random.normal(size=15)[school] + 0.4 * random.normal(size=60)
    y = b.array(means[room] + random.normal(size=300))
    room, school = b.xp.asarray(room), b.xp.asarray(school)

    def model() -> None:
        schools = effects(b, "schools", normals(b, "mu"), positive(b, "tau_school"), 15, False)
        classes = effects(b, "classes", 0.0, positive(b, "tau_class"), 60, False)
        b.observe(b.dist.Normal((schools[school] + classes)[room], positive(b, "sigma")), y)

    return model


def drug_levels(b: Backend, random: np.random.Generator) -> Model:
    """A dose that twelve patients absorb and clear, each at a rate of their own."""
    hours = np.array([0.5, 1, 2, 4, 8, 12, 24])
    clearing = np.exp(-2 + 0.3 * random.normal(size=(12, 1)))
    level = 10 * (np.exp(-clearing * hours) - np.exp(-(clearing + 1.2) * hours))
    y, hours = b.array((level + 0.4 * random.normal(size=level.shape)).ravel()), b.array(hours)

    def model() -> None:
        rates = effects(b, "rates", normals(b, "mu") - 2, positive(b, "tau", 0.5), 12, True)
        absorbed = 1 - b.xp.exp(-b.ppl.sample("uptake", b.dist.LogNormal(0.0, 1.0)) * hours)
        left = absorbed * b.xp.exp(-b.xp.exp(rates)[:, None] * hours)
        level = b.ppl.sample("dose", b.dist.LogNormal(2.0, 1.0)) * left
        b.observe(b.dist.Normal(level.reshape(-1), positive(b, "sigma")), y)

    return model


def extra_zeros(b: Backend, random: np.random.Generator) -> Model:
    x = np.c_[np.ones(400), random.normal(size=(400, 3))]
    is_counted = x @ [0.5, 0, 1, 0] + random.logistic(size=400) > 0
    counts = is_counted * random.poisson(np.exp(x @ [0.3, 0.5, 0, -0.3]))
    x, y, is_zero = b.array(x), b.array(counts), b.array(counts == 0)

    def model() -> None:
        share = 1 / (1 + b.xp.exp(-x @ normals(b, "gate", 4, scale=2.0)))
        chance = b.xp.exp(b.dist.Poisson(b.xp.exp(x @ normals(b, "beta", 4))).log_prob(y))
        with b.ppl.plate("rows", 400):
            b.ppl.factor("counts", b.xp.log(share * chance + (1 - share) * is_zero))

    return model


def one_factor(b: Backend, random: np.random.Generator) -> Model:
    """Six tests of 100 people, with positive loadings."""
    scores = random.normal(size=(100, 1)) * random.uniform(0.5, 1.2, 6)
    y = b.array((scores + 0.7 * random.normal(size=scores.shape)).ravel())

    def model() -> None:
        loadings = b.ppl.sample("loadings", b.dist.LogNormal(0.0, 0.5).expand([6]).to_event(1))
        f = normals(b, "means", 6) + normals(b, "trait", 100)[:, None] * loadings
        b.observe(b.dist.Normal(f.reshape(-1), positive(b, "sigma")), y)

    return model


SITES = {
    seasons: "tau tau_season sigma trend season",
    autoregressive_counts: "memory tau mu level",
    ridge: "precision sigma w",
    league: "mu home tau_attack tau_defence attack defence",
    nested_classes: "mu tau_school tau_class sigma schools classes",
    drug_levels: "mu tau uptake dose sigma rates",
    extra_zeros: "gate beta",
    one_factor: "loadings means sigma trait",
}
"""What is compared with each one's reference."""
