"""Discrete latents' posteriors, against exact enumeration."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from torch.testing import assert_close

from pyro_empatch import predict, sample, to_arviz

QUICK = {"ess": 800, "progress": False}
GRID = torch.linspace(-8, 8, 801)


def shares(draws, count):
    return torch.nn.functional.one_hot(draws.long(), count).float().mean(0)


def change_point(y=None):
    level = pyro.sample("level", dist.Normal(0.0, 2.0))
    change = pyro.sample("change", dist.Categorical(torch.ones(8)))
    with pyro.plate("time", 8) as time:
        pyro.sample("obs", dist.Normal(level * (time >= change), 1.0), obs=y)


@pytest.mark.parametrize("model", [change_point, config_enumerate(change_point)])
def test_a_change_point_has_its_posterior_and_predictions_use_it(model):
    y = torch.tensor([0.1, -0.4, 0.3, 1.2, 1.0, 2.6, 2.1, 2.4])
    means = GRID[:, None, None] * (torch.arange(8) >= torch.arange(8)[:, None])
    joint = dist.Normal(means, 1.0).log_prob(y).sum(-1) + dist.Normal(0, 2).log_prob(GRID)[:, None]
    exact = joint.flatten().softmax(0).view_as(joint)
    chains = sample(model, (y,), **QUICK)
    assert chains.converged
    assert_close(shares(chains.get_samples()["change"], 8), exact.sum(0), atol=0.05, rtol=0)
    expected = (exact[..., None] * means).sum((0, 1))
    assert_close(predict(model, chains, (), num_samples=800).mean, expected, atol=0.15, rtol=0)
    assert to_arviz(model, chains).posterior["change"].shape == (16, chains.num_samples)


def test_a_mixtures_assignments_have_their_posterior_and_are_summed_out_of_its_likelihood():
    def mixture(y):
        loc = pyro.sample("loc", dist.Normal(3.0, 1.0))
        with pyro.plate("rows", len(y)):
            second = pyro.sample("second", dist.Bernoulli(0.4))
            pyro.sample("obs", dist.Normal(loc * second, 1.0), obs=y)

    def each_component(loc):
        second = dist.Normal(loc[:, None], 1.0).log_prob(y).exp() * 0.4
        return dist.Normal(0.0, 1.0).log_prob(y).exp() * 0.6, second

    y = torch.tensor([-0.5, 0.4, 1.4, 2.0, 3.3])
    first, second = each_component(GRID)
    weights = ((first + second).log().sum(1) + dist.Normal(3.0, 1.0).log_prob(GRID)).softmax(0)
    chains = sample(mixture, (y,), **QUICK)
    draws = chains.get_samples()
    assert_close(draws["second"].mean(0), weights @ (second / (first + second)), atol=0.05, rtol=0)
    exported = to_arviz(mixture, chains, y).log_likelihood["obs"].values.reshape(-1, 5)
    assert_close(torch.tensor(exported), sum(each_component(draws["loc"])).log(), atol=1e-4, rtol=0)


def test_a_hidden_markov_models_paths_have_their_joint_posterior():
    moves, y = torch.tensor([[0.8, 0.2], [0.3, 0.7]]), torch.tensor([0.2, 1.1, 2.0, 0.9])

    def hidden_markov():
        loc, state = pyro.sample("loc", dist.Normal(2.0, 0.5)), 0
        for time in pyro.markov(range(4)):
            state = pyro.sample(f"state_{time}", dist.Categorical(moves[state]))
            pyro.sample(f"y_{time}", dist.Normal(loc * state, 1.0), obs=y[time])

    paths = torch.tensor(list(itertools.product(range(2), repeat=4)))
    prior = moves[torch.nn.functional.pad(paths, (1, -1)), paths].log().sum(1)
    joint = dist.Normal(GRID[:, None, None] * paths, 1.0).log_prob(y).sum(-1) + prior
    exact = (joint + dist.Normal(2.0, 0.5).log_prob(GRID)[:, None]).logsumexp(0).softmax(0)
    draws = sample(hidden_markov, **QUICK).get_samples()
    numbers = sum(draws[f"state_{time}"] * 2 ** (3 - time) for time in range(4))
    assert_close(shares(numbers, 16), exact, atol=0.04, rtol=0)


def _switch(counts=None):
    rates = pyro.sample("rates", dist.Exponential(0.2).expand([2]).to_event(1))
    day = pyro.sample("day", dist.Categorical(torch.ones(30)))
    with pyro.plate("days", 30):
        rate = torch.where(torch.arange(30) < day, rates[..., 0], rates[..., 1])
        pyro.sample("obs", dist.Poisson(rate), obs=counts)


_STEP = torch.tensor([19.0, 21] * 5 + [0.0, 2] * 10)


def test_the_guide_of_chains_starts_others_and_cannot_predict_without_the_discrete_latent():
    guide = sample(_switch, (_STEP,), ess=200, progress=False).guide
    again = sample(_switch, (_STEP,), guide=guide, ess=200, progress=False)
    assert again.get_samples()["day"].median() == 10
    with pytest.raises(ValueError, match="no draws of the discrete latent 'day'"):
        predict(guide.model, guide, None)


@pytest.mark.parametrize(
    ("prior", "advice"), [(dist.Bernoulli(0.5), "infer_discrete"), (dist.Poisson(2.0), "truncate")]
)
def test_discrete_latents_that_chains_cannot_take_get_advice_that_works(prior, advice):
    def model():
        pyro.sample("obs", dist.Normal(pyro.sample("count", prior), 1.0), obs=torch.tensor(1.0))

    with pytest.raises(ValueError, match=advice):
        sample(model)
