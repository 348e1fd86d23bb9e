"""What cannot fit in memory is refused before it is allocated."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from pyro_empatch import EnsemblePatchGuide, export, lift, predict, sample, to_arviz
from pyro_empatch.prediction import sample_outputs

from ..scenarios import line, linear_model, retrofit

MANY = 10**6


def pair(**options):
    net = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))
    return (model := lift(net, "normal", num_data=1000)), EnsemblePatchGuide(model, **options)


CALLS = {
    "components": lambda x, y: pair(num_components=MANY),
    "predict": lambda x, y: predict(*pair(), x, num_samples=MANY),
    "new targets": lambda x, y: predict(*pair(), x).sample(MANY),
    "outputs": lambda x, y: sample_outputs(*pair(), x, num_samples=MANY),
    "export": lambda x, y: export(*pair(), num_samples=MANY),
    "to_arviz": lambda x, y: to_arviz(*pair(), x, y, num_samples=MANY),
    "chains": lambda x, y: sample(linear_model, (x, y), num_chains=MANY, progress=False),
    "logits": lambda x, y: export(
        *retrofit(nn.Linear(3, 50), "categorical", (x, (y > 0).long())), num_samples=MANY
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_number_that_cannot_fit_is_refused(name, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**26))
    with pytest.raises(MemoryError, match="GiB"), torch.random.fork_rng():
        CALLS[name](*line(1000))
