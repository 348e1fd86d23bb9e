"""The estimators' network, and its guide.

The design follows TabM (Gorishniy, Kotelnikov and Babenko, 2024), with the embeddings of numbers
of Gorishniy, Rubachev and Babenko (2022).
"""

import math
from functools import partial
from itertools import pairwise
from typing import Self

import torch
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from .. import EnsemblePatchGuide, lift
from ..network import InputGain, LiftedModel, Likelihood, init_to_network
from ..network.describing import LikelihoodName

_BINS, _WAVES, _SIZE, _RESOLVING_ROWS = 32, 8, 4, 4000
_SLOWEST, _FASTEST, _EMBEDDING_SCALE, _SPREAD = 0.1, 2.0, 0.6, 0.5
_SAMPLE = 20_000


class Embedding(nn.Module):
    """Adds to the inputs a few learned functions of each number, made of ramps and of waves.

    A dense layer is slow to learn a sharp response to one input. The ramps lie between the
    quantiles of ``x`` and start with no weight. Beyond ``x`` they and the waves are level.
    Few rows cannot tell fine detail from noise, so they get fewer ramps and slower waves.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor
    ends: Tensor
    scales: Tensor

    def __init__(self, columns: list[int], bins: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns))
        for name, length in {"starts": bins, "slopes": bins, "ends": 2}.items():
            self.register_buffer(name, torch.zeros(len(columns), length, 1))
        self.register_buffer("scales", torch.zeros(_WAVES, 1))
        self.ramps = nn.Parameter(torch.zeros(len(columns), _SIZE, bins))
        self.waves = nn.Parameter(torch.randn(len(columns), _SIZE, _WAVES) / math.sqrt(_WAVES))
        self.frequencies = nn.Parameter(torch.randn(len(columns), _WAVES, 1))
        self.phases = nn.Parameter(math.pi * (2 * torch.rand(len(columns), _WAVES, 1) - 1))

    @classmethod
    def of(cls, x: Tensor, numbers: list[int]) -> Self | None:
        """One for the columns ``numbers`` of ``x`` that have over two values, if any do."""
        x = x[torch.randperm(len(x))[:_SAMPLE]]
        if not (columns := [i for i in numbers if len(x[:, i].unique()) > 2]):
            return None
        share = min(max(len(x) / _RESOLVING_ROWS, 0.07), 1)
        bins, fastest = round(_BINS * share ** (1 / 3)), _FASTEST * share**0.7
        knots = x[:, columns].quantile(torch.linspace(0, 1, bins + 1).to(x), 0).T[..., None]
        embedding = cls(columns, bins)
        embedding.starts.copy_(knots[:, :-1])
        embedding.slopes.copy_(1 / knots.diff(dim=1).clamp_min(1e-4))
        embedding.ends.copy_(knots[:, [0, -1]])
        scales = torch.logspace(math.log10(_SLOWEST), math.log10(fastest), _WAVES)
        embedding.scales.copy_(2 * math.pi * scales[:, None])
        return embedding

    def forward(self, x: Tensor) -> Tensor:
        numbers = x.T[self.columns, None].clamp(*self.ends.chunk(2, 1))  # [columns, 1, rows]
        ramps = (numbers - self.starts).mul_(self.slopes).clamp_(0, 1).sub_(0.5)
        waves = torch.addcmul(self.phases, numbers, self.frequencies * self.scales)
        made = torch.baddbmm(
            self.ramps.bmm(ramps),
            self.waves,
            waves.cos(),
            beta=_EMBEDDING_SCALE,
            alpha=_EMBEDDING_SCALE,
        )
        if made.requires_grad:  # Products with a transposed gradient are several times slower.
            made.register_hook(Tensor.contiguous)
        return torch.cat([x, made.flatten(0, 1).T], 1)


class TableNetwork(nn.Module):
    """A network whose inputs, layers and outputs have these ``sizes``, after any ``embedding``.

    The last ``carried`` inputs skip the layers, and follow their outputs into ``shape``. Its
    ``layout`` is the number of inputs, and the arguments of the embedding.
    """

    def __init__(
        self, sizes: list[int], embedding: Embedding | None, carried: int, shape: nn.Module
    ) -> None:
        super().__init__()
        layers, columns = nn.Sequential(), [] if embedding is None else embedding.columns.tolist()
        self.layout = sizes[0], None if embedding is None else (columns, embedding.ramps.shape[2])
        if embedding is not None:
            layers.add_module("embedding", embedding)
        sizes = [sizes[0] - carried + _SIZE * len(columns), *sizes[1:]]
        layers.add_module("gains", InputGain(sizes[0]))
        for number, (before, after) in enumerate(pairwise(sizes[:-1])):
            layers.add_module(f"hidden{number}", nn.Linear(before, after))
            layers.add_module(f"activation{number}", nn.SiLU() if number else nn.ReLU())
        layers.add_module("head", nn.Linear(sizes[-2], sizes[-1]))
        self.layers, self.carried, self.shape = layers.float(), carried, shape

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.layers(x[:, : -self.carried])
        return self.shape(torch.cat([outputs, x[:, -self.carried :]], 1))


def patched(
    net: TableNetwork,
    likelihood: Likelihood | LikelihoodName,
    rows: int,
    prior_scale: float,
    count: int,
    signs: bool,
) -> tuple[LiftedModel, EnsemblePatchGuide]:
    """A model and a guide whose components each have their own gains, biases and head.

    Random ``signs`` on the inputs make them as unlike as separate networks, but slow to train.
    """
    model = lift(
        net,
        likelihood,
        num_data=rows,
        prior_scale=prior_scale,
        prior_centre="zero",
        output="layers.head",
        class_dim=-1,
    )
    guide = EnsemblePatchGuide(
        model,
        count,
        init_loc_fn=partial(_own_start, signs),
        coupling="joint",
        per_example=True,
        gains="outputs",
        init_spread=0,
    )
    return model, guide


def _own_start(signs: bool, site: Message) -> Tensor:
    like = init_to_network(site)
    assert isinstance(like, Tensor)
    if site["name"] != "layers.gains.weight":
        return like.uniform_(-0.1, 0.1)
    return 2.0 * torch.randint_like(like, 2) - 1 if signs else like.normal_(1, _SPREAD)
