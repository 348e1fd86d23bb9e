"""A multilayer perceptron."""

from itertools import pairwise

from torch import nn

from pyro_empatch.network import InputGain


def mlp(
    *sizes: int,
    batch_norm: bool = False,
    input_gain: bool = False,
    dropout: float = 0.0,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """``mlp(13, 50, 10)`` has 13 inputs, one hidden layer of 50 units, and 10 outputs."""
    layers: list[nn.Module] = [nn.Flatten()]
    if input_gain:
        layers.append(InputGain(sizes[0]))
    for fan_in, fan_out in pairwise(sizes[:-1]):
        layers.append(nn.Linear(fan_in, fan_out, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(fan_out))
        layers.append(activation())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))
