"""Whether epistemic uncertainty helps: active learning, and Thompson sampling in a bandit."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor

import pyro_empatch as ep
from pyro_empatch.prediction import sample_outputs

from ..deep.images import Rows
from .regressions import table
from .tasks import dense, run, train

_ROUNDS, _PICKED = 8, 10
_PLAYS, _AT_ONCE = 600, 30


def _digits() -> Rows:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    return x[order].float() / 16, y[order]


def active(name: str, choice: str, folder: Path, seed: int) -> float:
    """The test error with 100 labels: 20 at random, and then ten at a time by ``choice``."""
    torch.manual_seed(seed)
    if name == "digits":
        x, y = _digits()
        (x, y), test, outputs = (x[:1000], y[:1000]), (x[1000:], y[1000:]), 10
    else:
        (x, y), _, test, log_unit = table(name, folder, seed, gap=False)
        outputs = 1
    known = torch.zeros(len(y), dtype=torch.bool).index_fill(0, torch.arange(20), True)
    for number in range(_ROUNDS + 1):
        net = train(dense(x.shape[1], 50, outputs), rows := (x[known], y[known]), 300, decay=1e-3)
        if number == _ROUNDS:
            break
        scores = torch.rand(len(y))
        if choice == "disagreement":
            likelihood = "normal" if outputs == 1 else "categorical"
            scores = ep.predict(*ep.retrofit(net, likelihood, rows, progress=False), x).disagreement
        known[scores.masked_fill(known, -1).topk(_PICKED).indices] = True
    output = run(net, test[0])
    if outputs > 1:
        return float((output.argmax(1) != test[1]).float().mean())
    return float((output[:, 0] - test[1]).square().mean().sqrt() * torch.tensor(log_unit).exp())


def _rewards(name: str) -> tuple[Tensor, Tensor, float]:
    """Each play's context and every arm's mean reward, and the rewards' noise."""
    if name == "digits":  # The right digit pays 1.
        x, y = _digits()
        return x[:_PLAYS], torch.eye(10)[y[:_PLAYS]], 0.0
    x = torch.randn(_PLAYS, 4)
    return x, (x @ torch.randn(4, 6) / 2 + torch.randn(6)).sin(), 0.3


def bandit(name: str, choice: str, seed: int) -> float:
    """The mean regret of 600 plays. The network has an output for each arm, and learns every 30."""
    torch.manual_seed(seed)
    x, means, noise = _rewards(name)
    paid, arms = means + noise * torch.randn_like(means), means.shape[1]
    net, played = dense(x.shape[1], 32, arms), torch.arange(_AT_ONCE) % arms
    optimizer = torch.optim.Adam(net.parameters(), 0.01, weight_decay=1e-3, fused=True)
    while (count := len(played)) < _PLAYS:
        seen, new = played[:, None] == torch.arange(arms), x[count : count + _AT_ONCE]
        for _ in range(100):
            optimizer.zero_grad()
            (net(x[:count]) - paid[:count])[seen].square().mean().backward()
            optimizer.step()
        values = run(net, new)
        if choice == "Thompson":
            data = x[:count], paid[:count].where(seen, torch.nan)
            pair = ep.retrofit(net, "normal", data, progress=False)
            values = sample_outputs(*pair, new, num_samples=len(new), seed=count).diagonal().T
        elif choice == "ε-greedy":
            values = torch.where(torch.rand(len(new), 1) < 0.1, torch.rand_like(values), values)
        played = torch.cat([played, values.argmax(1)])
    return float((means.amax(1) - means[range(_PLAYS), played]).mean())
