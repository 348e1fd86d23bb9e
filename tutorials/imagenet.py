"""Train a ResNet on an ImageFolder tree, such as ImageNet, on many processes.

    torchrun --nproc-per-node 8 -m tutorials.imagenet DIR --depth 50

DIR holds train/ and val/, each with one folder for each class. Run the command again to resume.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from models import torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--depth", type=int, default=18)
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--batch-size", type=int, default=32, help="for each process")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--weight-decay", type=float, default=1e-4)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--workers", type=int, default=8)
parser.add_argument("--checkpoint", type=Path, help="output/resnetDEPTH.safetensors by default")


def loader(args: argparse.Namespace, part: str, *steps: nn.Module) -> DataLoader:
    """``fit`` and ``evaluate`` share an ordinary loader between the processes by themselves."""
    scale = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    images = ImageFolder(
        args.data / part, transforms.Compose([*steps, transforms.ToTensor(), scale])
    )
    return DataLoader(images, args.batch_size, shuffle=part == "train", num_workers=args.workers)


def main(args: argparse.Namespace) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    size = args.size
    train = loader(
        args, "train", transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()
    )
    test = loader(args, "val", transforms.Resize(size * 8 // 7), transforms.CenterCrop(size))

    rows = len(train.dataset)
    net = torchvision_resnet(args.depth, len(train.dataset.classes)).to(device)
    # This prior is the usual weight decay on the mean loss.
    model = lift(net, "categorical", num_data=rows, prior_scale=(args.weight_decay * rows) ** -0.5)
    guide = EnsemblePatchGuide(model)
    fit(
        model,
        guide,
        train,
        epochs=args.epochs,
        optimizer=lambda groups: torch.optim.SGD(groups, args.lr, momentum=0.9),
        scheduler="cosine",
        autocast=torch.bfloat16 if device.type == "cuda" else None,
        checkpoint=args.checkpoint or f"output/resnet{args.depth}.safetensors",
    )
    scores = evaluate(model, guide, test)
    if os.environ.get("RANK", "0") == "0":
        print(scores)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(parser.parse_args())
