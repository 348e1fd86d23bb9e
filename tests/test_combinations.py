"""Every pair of a fit, a likelihood, a form of data and an operation, against plain torch.

A cell agrees with the reference, or is refused by name. New features join the lists below.
"""

import itertools
import math
import random
from dataclasses import dataclass
from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule
from scipy.optimize import minimize_scalar
from torch import nn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyro_empatch as ep
from pyro_empatch import EnsemblePatchGuide
from pyro_empatch.deployment import one_pass
from pyro_empatch.guide import gather
from pyro_empatch.network import Weighted, init_to_network
from pyro_empatch.prediction import Conformal, calibrate
from pyro_empatch.training import Recipe, measure_doubt

from .scenarios import fit, retrofit

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, DRAWS = 60, 100
GUIDES = {
    "default": EnsemblePatchGuide,
    "recipe": EnsemblePatchGuide,
    "free": partial(EnsemblePatchGuide, gains=None, coupling="joint"),
    "point": EnsemblePatchGuide.map,
    "AutoNormal": partial(AutoNormal, init_loc_fn=init_to_network, init_scale=0.02),
    "posterior": partial(EnsemblePatchGuide.posterior, num_components=4),
    "ensemble": EnsemblePatchGuide.map,
    "retrofit": None,
}
LIKELIHOODS = ["categorical", "normal", "loss", "heads", "hand-written"]
FORMS = ["tensors", "mapping", "loader", "frame", "mask", "weights", "float64"]


class Net(nn.Module):
    """Its first output is a mean, and the other three are logits."""

    def __init__(self, likelihood):
        super().__init__()
        self.body, self.head, self.likelihood = nn.Linear(2, 3), nn.Linear(3, 4), likelihood
        with torch.no_grad():  # The same backbone each time, as a pretrained one would be.
            (
                self.body.weight.copy_(torch.tensor([[1.0, 0], [0, 1], [-1, -1]])),
                self.body.bias.zero_(),
            )

    def forward(self, x):
        output = self.head(self.body(x).tanh())
        parts = {"value": output[:, 0], "label": output[:, 1:]}
        kind = {"categorical": "label", "heads": None}.get(self.likelihood, "value")
        return parts if kind is None else parts[kind]


class Regression(PyroModule):
    def forward(self, x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        seen = True if y is None else ~y.isnan()
        with pyro.plate("data", len(x)), poutine.mask(mask=seen):
            pyro.sample("obs", dist.Normal(x @ w.to(x.dtype), 0.5), obs=y)


def squared_error(output, y):
    return (output - y).square()


def under_svi(model, guide, data, *, lr, **options):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": lr}), Trace_ELBO())
    with Recipe(model, guide, data, **options) as recipe:
        for _ in recipe:
            for batch in recipe.batches():
                svi.step(*batch)


@dataclass
class Cell:
    kind: str
    likelihood: str
    form: str

    def __post_init__(self):
        self.x = torch.randn(ROWS, 2)
        self.values = self.x[:, 0] + 0.5 * torch.randn(ROWS)
        self.labels = (self.x[:, 0] + torch.randn(ROWS) > 0).long() * 2
        self.y = self.labels if self.likelihood == "categorical" else self.values
        counts = {"mask": torch.arange(ROWS) % 3 > 0, "weights": torch.arange(ROWS) % 3}
        self.counts = counts.get(self.form, torch.ones(ROWS)).float()
        self.site = {"site": "value"} if self.likelihood == "heads" else {}
        self.pair = self.build()
        # The reference knows a mixture's draws, and not what widens them: see check_doubt.
        options = {} if self.kind == "posterior" else {"epochs": 5, "lr": 0.1, "doubt": False}
        train = under_svi if self.kind == "recipe" else fit
        for member in self.members(self.pair) * (self.kind != "retrofit"):
            train(*member, self.data(), **options)

    def build(self):
        def member():
            if self.likelihood == "hand-written":
                model = Regression()
            else:
                named = {
                    "loss": squared_error,
                    "heads": {"value": "normal", "label": "categorical"},
                }
                likelihood = named.get(self.likelihood, self.likelihood)
                if self.kind == "retrofit":
                    net = Net(self.likelihood)
                    model = ep.lift(net, likelihood, num_data=ROWS, sites="head", output="head")
                    fit(model, EnsemblePatchGuide.map(model), self.data(), epochs=30, lr=0.1)
                    return retrofit(net, likelihood, self.data(), sites="head", output="head")
                model = ep.lift(
                    Net(self.likelihood), likelihood, num_data=ROWS, sites="head", output="head"
                )
            gains = self.kind in ("default", "recipe") and self.likelihood != "hand-written"
            return model, GUIDES[self.kind](model, **{"gains": "inputs"} if gains else {})

        if self.kind != "ensemble":
            return member()
        members = [member(), member()]
        return members[0][0], gather(members)

    @staticmethod
    def members(pair):
        return getattr(pair[1], "members", [pair])

    def inputs(self, later=False):
        """Later frames come with their columns in another order."""
        if self.form == "frame":
            return pd.DataFrame(self.x.numpy(), columns=["a", "b"]).iloc[:, :: -1 if later else 1]
        return self.x.double() if self.form == "float64" else self.x

    def targets(self, y):
        if self.form == "mask":
            return y.where(self.counts > 0, torch.nan if y.is_floating_point() else -100)
        if self.form == "frame":
            return pd.Series(y.numpy())
        return y.double() if self.form == "float64" and y.is_floating_point() else y

    def data(self, later=False):
        x, y = self.inputs(later), self.targets(self.y)
        if self.likelihood == "heads":
            y = {"value": y, "label": self.targets(self.labels)}
        if self.form == "weights":
            y = Weighted(y, self.counts)
        if self.form == "loader" and self.likelihood == "heads":
            return DataLoader([(x[i], {k: v[i] for k, v in y.items()}) for i in range(ROWS)], 25)
        if self.form == "loader":
            return DataLoader(TensorDataset(x, y), 25)
        return {"x": x, "y": y} if self.form == "mapping" else (x, y)

    def predict(self, pair=None):
        options = {"num_samples": DRAWS, "seed": 0, **self.site}
        x = self.data(later=True) if self.form == "loader" else self.inputs(later=True)
        return ep.predict(*pair or self.pair, x, **options)

    @torch.no_grad()
    def reference(self, factor=1.0, *, at_mean=None):
        """The draws' distribution [draws, rows], from the guide's own calls and plain torch."""
        outputs, scales = [], []
        for model, guide in self.members(self.pair) * (DRAWS // len(self.members(self.pair))):
            draw = at_mean or guide(self.x, self.y if self.likelihood == "hand-written" else None)
            if self.likelihood == "hand-written":
                outputs.append(self.x @ draw["w"]), scales.append(0.5)
                continue
            hidden = model.net.body(self.x).tanh() * (1 + draw.get("head._in_gain", 0))
            output = hidden @ draw["head.weight"].T + draw["head.bias"]
            head = next(iter(model.likelihood.heads().values()))
            if self.likelihood == "categorical":
                offset = 0 if head.offset is None else head.offset
                outputs.append((output[:, 1:] + offset) / head.temperature)
            else:
                outputs.append(output[:, 0])
                scales.append(
                    getattr(head, "log_scale", torch.zeros(1)).mean().exp() * head.temperature
                )
        if self.likelihood == "categorical":
            return Categorical(logits=torch.stack(outputs) / factor)
        return Normal(torch.stack(outputs), torch.tensor(scales)[:, None] * factor)

    def mean_over_rows(self, terms):
        return (terms * self.counts).sum(-1) / self.counts.sum()

    def nll(self, draws):
        if self.likelihood == "loss":
            return self.mean_over_rows(squared_error(draws.loc, self.y)).mean()
        return self.mean_over_rows(math.log(DRAWS) - draws.log_prob(self.y).logsumexp(0))


def assert_is_mean_of(actual, draws):
    """Within the error of two sets of so many draws."""
    assert ((actual - draws.mean(0)).abs() <= 6 * draws.std(0) / DRAWS**0.5 + 1e-4).all()


def means_of(draws):
    return draws.probs if isinstance(draws, Categorical) else draws.loc


def check_predict(cell, _):
    assert_is_mean_of(cell.predict().mean, means_of(cell.reference()))


def check_evaluate(cell, _):
    nll = ep.evaluate(*cell.pair, cell.data(later=True), num_samples=DRAWS, **cell.site)["nll"]
    assert nll == pytest.approx(float(cell.nll(cell.reference())), rel=0.04)


def check_calibrate(cell, _):
    calibrate(*cell.pair, cell.data(later=True), num_samples=DRAWS, **cell.site)

    def nll(factor):
        torch.manual_seed(0)
        return float(cell.nll(cell.reference(factor)))

    assert nll(1.0) < minimize_scalar(nll, bounds=(0.3, 3), options={"xatol": 0.1}).fun + 0.01


def check_conformal(cell, _):
    prediction, y = cell.predict(), cell.targets(cell.y)
    conformal = Conformal(prediction, Weighted(y, cell.counts) if cell.form == "weights" else y)
    if cell.likelihood == "categorical":
        covered = conformal.sets(prediction, 0.8)[range(ROWS), cell.y]
    else:
        lower, upper = conformal.interval(prediction, 0.8)
        covered = (lower - 1e-5 <= cell.y) & (cell.y <= upper + 1e-5)
    assert 0.8 <= cell.mean_over_rows(covered) <= 0.86


def check_to_arviz(cell, _):
    data = cell.data(later=True)
    args = next(iter(DataLoader(data.dataset, ROWS))) if cell.form == "loader" else data
    args = args.values() if cell.form == "mapping" else args
    exported = ep.to_arviz(*cell.pair, *args, num_samples=DRAWS)
    site, draws = cell.site.get("site", "obs"), cell.reference()
    if cell.likelihood == "loss":
        assert not hasattr(exported, "log_likelihood")
        return assert_is_mean_of(
            torch.tensor(exported.posterior_predictive[site].values[0]).mean(0), draws.loc
        )
    rows = cell.counts > 0 if cell.form == "mask" else slice(None)
    expected = (draws.log_prob(cell.y) * cell.counts)[:, rows]
    terms = torch.tensor(exported.log_likelihood[site].values[0])
    assert terms.shape == expected.shape
    assert_is_mean_of(terms.sum(1).mean(), expected.sum(1))


def fresh(cell):
    """Pyro's guides have no parameters before their first call."""
    pair = cell.build()
    if cell.kind == "AutoNormal":
        pyro.clear_param_store()
        pair[1](*(cell.x, cell.y) if cell.likelihood == "hand-written" else (None,))
    return pair


def check_save(cell, folder):
    expected = cell.predict()
    ep.save(folder / "fit", *cell.pair)
    ep.load(folder / "fit", *(loaded := fresh(cell)))
    actual = cell.predict(loaded)
    assert_close((actual.mean, actual.uncertainty), (expected.mean, expected.uncertainty))


def check_state_dict(cell, _):
    expected, loaded = cell.predict(), fresh(cell)
    for source, target in zip(cell.pair, loaded, strict=True):
        target.load_state_dict(source.state_dict())
    actual = cell.predict(loaded)
    assert_close((actual.mean, actual.uncertainty), (expected.mean, expected.uncertainty))


def check_export(cell, _):
    served = ep.export(*cell.pair, num_samples=DRAWS, **cell.site)
    assert_is_mean_of(served(cell.x)[0], means_of(cell.reference()))


def check_one_pass(cell, _):
    single = one_pass(*cell.pair, cell.data(later=True))
    actual, means = cell.predict(single).mean, cell.pair[1].mean()
    cell.pair = single
    assert_close(actual, means_of(cell.reference(at_mean=means))[0], atol=1e-4, rtol=1e-4)


def check_doubt(cell, folder):
    """It moves no mean, ranks its reference rows evenly, and travels."""
    before = cell.predict()
    if cell.kind != "retrofit":
        measure_doubt(*cell.pair, cell.data(later=True), cell.data(later=True))
    after = cell.predict()
    assert_close(after.mean, before.mean)
    assert_close(after.unfamiliarity.sort().values, torch.linspace(0, 1, ROWS), atol=0.2, rtol=0)
    served = ep.export(*cell.pair, num_samples=DRAWS, unfamiliarity=True, **cell.site)
    expected = after.uncertainty, after.disagreement, after.unfamiliarity
    assert_close(served(cell.x)[1:], expected, atol=0.01, rtol=0.01)
    check_save(cell, folder)


OPERATIONS = {name[6:]: check for name, check in list(globals().items()) if name[:6] == "check_"}
REFUSALS = [
    ({"hand-written", "weights"}, "Weighted"),
    ({"hand-written", "calibrate"}, "needs a lifted model"),
    ({"hand-written", "export"}, "made by lift"),
    ({"hand-written", "one_pass"}, "made by lift"),
    ({"hand-written", "doubt"}, "made by lift"),
    ({"retrofit", "loss"}, "one head"),
    ({"retrofit", "heads"}, "one head"),
    ({"loss", "calibrate"}, "tempers"),
    ({"weights", "conformal"}, "weights"),
    ({"AutoNormal", "one_pass"}, "EnsemblePatchGuide"),
    ({"ensemble", "one_pass"}, "EnsemblePatchGuide"),
]


def pairwise(*axes):
    """Cells in which every value of each axis meets every value of each other."""
    cells, chosen, seen = list(itertools.product(*axes)), [], set()
    cells = [cell for cell in cells if not {"retrofit", "hand-written"} <= set(cell)]
    random.Random(0).shuffle(cells)
    # A refusal says nothing about the cell's other pairs, so those need cells of their own.
    refused = {cell: [names for names, _ in REFUSALS if names <= set(cell)] for cell in cells}
    pairs = {c: set(map(frozenset, refused[c] or itertools.combinations(c, 2))) for c in cells}
    while pairs[best := max(cells, key=lambda cell: len(pairs[cell] - seen))] - seen:
        chosen.append(best)
        seen |= pairs[best]
    return sorted(chosen)


@pytest.mark.parametrize(
    ("kind", "likelihood", "form", "operation"),
    pairwise(GUIDES, LIKELIHOODS, FORMS, OPERATIONS),
)
def test_cell(kind, likelihood, form, operation, tmp_path):
    words = [w for names, w in REFUSALS if names <= {kind, likelihood, form, operation}]
    if not words:
        return OPERATIONS[operation](Cell(kind, likelihood, form), tmp_path)
    with pytest.raises((TypeError, ValueError), match="|".join(words)):
        OPERATIONS[operation](Cell(kind, likelihood, form), tmp_path)
