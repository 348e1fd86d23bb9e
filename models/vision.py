"""torchvision's ResNets, untrained."""

from torch import nn

DEPTHS = (18, 34, 50, 101, 152)


def torchvision_resnet(
    depth: int = 18, num_classes: int = 1000, in_channels: int = 3, *, head_dropout: float = 0.0
) -> nn.Module:
    from torchvision.models import get_model

    if depth not in DEPTHS:
        raise ValueError(f"torchvision's ResNets have the depths {DEPTHS}, not {depth}.")
    net = get_model(f"resnet{depth}", num_classes=num_classes)
    if in_channels != 3:
        net.conv1 = nn.Conv2d(in_channels, 64, 7, 2, 3, bias=False)
    if head_dropout:
        net.fc = nn.Sequential(nn.Dropout(head_dropout), net.fc)
    return net
