"""Reference networks for the tutorials, benchmarks and tests. Not part of the installed package."""

from .mlp import mlp
from .pyramidnet import PyramidNet
from .resnet import CifarResNet
from .vision import torchvision_resnet

__all__ = ["CifarResNet", "PyramidNet", "mlp", "torchvision_resnet"]
