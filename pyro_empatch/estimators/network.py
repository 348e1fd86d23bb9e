"""The estimators' network, and its guide.

The design follows TabM (Gorishniy, Kotelnikov and Babenko, 2024), with the embeddings of numbers
of Gorishniy, Rubachev and Babenko (2022).
"""

import math
from itertools import pairwise

import torch
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from ..guide.guide import EnsemblePatchGuide
from ..network.layers import InputGain
from ..network.lifted import LiftedModel
from ..network.lifting import init_to_network, lift
from ..network.likelihood import Likelihood

_BINS, _WAVES, _SIZE = 16, 6, 3
_FREQUENCY, _VOLUME = 0.2, 0.6
_MOST_EMBEDDED, _SAMPLE = 64, 20_000


class Embedding(nn.Module):
    """Adds to the inputs a few learned functions of each number, made of ramps and of waves.

    A dense layer is slow to learn a sharp response to one input. The ramps lie between the
    quantiles of ``x`` and start with no weight.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor

    def __init__(self, x: Tensor, columns: list[int]) -> None:
        super().__init__()
        knots = x[:, columns].quantile(torch.linspace(0, 1, _BINS + 1).to(x), 0).T[..., None]
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("starts", knots[:, :-1].contiguous())
        self.register_buffer("slopes", 1 / knots.diff(dim=1).clamp_min(1e-4).contiguous())
        self.ramps = nn.Parameter(torch.zeros(len(columns), _SIZE, _BINS))
        self.waves = nn.Parameter(torch.randn(len(columns), _SIZE, _WAVES) / math.sqrt(_WAVES))
        self.frequencies = nn.Parameter(torch.randn(len(columns), _WAVES, 1))
        self.phases = nn.Parameter(math.pi * (2 * torch.rand(len(columns), _WAVES, 1) - 1))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x.T[self.columns, None]  # [columns, 1, rows]
        ramps = (numbers - self.starts).mul_(self.slopes).clamp_(0, 1).sub_(0.5)
        waves = torch.addcmul(
            self.phases, numbers, self.frequencies, value=2 * math.pi * _FREQUENCY
        )
        made = torch.baddbmm(
            self.ramps.bmm(ramps), self.waves, waves.cos(), beta=_VOLUME, alpha=_VOLUME
        )
        if made.requires_grad:  # Products with a transposed gradient are several times slower.
            made.register_hook(Tensor.contiguous)
        return torch.cat([x, made.flatten(0, 1).T], 1)


def network(x: Tensor, outputs: int, width: int, depth: int, *, embedded: bool) -> nn.Sequential:
    """A network for inputs like ``x``. Flags and indicators are never embedded."""
    x, net = x[torch.randperm(len(x))[:_SAMPLE]], nn.Sequential()
    columns = [i for i, column in enumerate(x.T) if embedded and len(column.unique()) > 2]
    columns = columns if len(columns) <= _MOST_EMBEDDED else []
    if columns:
        net.add_module("embedding", Embedding(x, columns))
    sizes = [x.shape[1] + _SIZE * len(columns), *[width] * depth]
    net.add_module("signs", InputGain(sizes[0]))
    for number, (before, after) in enumerate(pairwise(sizes)):
        net.add_module(f"hidden{number}", nn.Linear(before, after))
        net.add_module(f"activation{number}", nn.SiLU() if number else nn.ReLU())
    net.add_module("head", nn.Linear(width, outputs))
    return net.float()


def usual_components(rows: int) -> int:
    """The default K. Few rows gain from more components; on many, they crowd their matrices."""
    return 16 if rows < 2000 else 8


def patched(
    net: nn.Sequential, likelihood: Likelihood, rows: int, prior_scale: float, count: int
) -> tuple[LiftedModel, EnsemblePatchGuide]:
    """A model and a guide whose components each have their own gains, biases and head."""
    options = {"prior_scale": prior_scale, "prior_centre": "zero", "output": "head"}
    model = lift(net, likelihood, num_data=rows, **options)  # type: ignore[arg-type]
    guide_options = {"coupling": "joint", "per_example": True, "gains": "outputs", "init_spread": 0}
    return model, EnsemblePatchGuide(model, count, init_loc_fn=_own_start, **guide_options)  # type: ignore[arg-type]


def _own_start(site: Message) -> Tensor:
    """A component's start. Random signs on the inputs make them as unlike as separate networks."""
    like = init_to_network(site)
    assert isinstance(like, Tensor)
    if site["name"] == "signs.weight":
        return 2.0 * torch.randint_like(like, 2) - 1
    return like.uniform_(-0.1, 0.1)
