"""Regressions whose data have a gap, and their networks."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..deep.images import Rows
from ..tabular.data import read_split
from .tasks import dense, trained

ACTIVATIONS = {"tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}
CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "wave": lambda x: (2 * x).sin() + 0.3 * x,
    "bump": lambda x: 2 * (-x.square()).exp() + 0.3 * (4 * x).cos(),
}
NOISE = 0.1
GAP = torch.linspace(-0.5, 0.5, 50)[:, None]
BEYOND = torch.cat([torch.linspace(-4, -3, 25), torch.linspace(3, 4, 25)])[:, None]


def clusters(curve: str, rows: int) -> Rows:
    """Noisy rows of a curve, at inputs between 1 and 2 away from zero."""
    x = (1 + torch.rand(rows)) * (torch.arange(rows) % 2 * 2 - 1)
    return x[:, None], CURVES[curve](x) + NOISE * torch.randn(rows)


def curve_network(activation: str) -> nn.Sequential:
    return dense(1, 50, 50, 1, activation=ACTIVATIONS[activation])


def curve_task(curve: str, activation: str, seed: int) -> tuple[nn.Module, Rows, Rows]:
    """A trained network, its 100 rows, and 1,000 more. Each task has noise of its own."""
    torch.manual_seed(
        100 * list(CURVES).index(curve) + 10 * list(ACTIVATIONS).index(activation) + seed
    )
    rows, test = clusters(curve, 100), clusters(curve, 1000)
    net = trained(f"curve,{curve},{activation},{seed}", curve_network(activation), rows, 1000)
    return net, rows, test


def table(name: str, folder: Path, seed: int, gap: bool) -> tuple[Rows, Rows, Rows, float]:
    """Standardised training, held-out and test rows, and the log of the targets' unit.

    With ``gap``, the test rows are the middle third along a feature, as in Foong et al. (2019).
    The seed chooses that feature, or else the standard split.
    At most 1,000 rows train, and as many are tested.
    """
    (x, y), (test_x, test_y) = read_split(name, folder / "uci", seed)
    if gap:
        x, y = np.concatenate([x, test_x]), np.concatenate([y, test_y])
        feature = np.random.default_rng(0).permutation(x.shape[1])[seed % x.shape[1]]
        low, middle, high = np.array_split(np.argsort(x[:, feature], kind="stable"), 3)
        kept = np.concatenate([low, high])
        x, y, test_x, test_y = x[kept], y[kept], x[middle], y[middle]
    some = np.random.default_rng(seed).permutation(len(test_y))[:1000]
    test_x, test_y = test_x[some], test_y[some]
    order = np.random.default_rng(seed).permutation(len(y))[:1250]
    held, kept = np.split(order, [len(order) // 5])

    def standard(inputs: np.ndarray, targets: np.ndarray) -> Rows:
        inputs = (inputs - x[kept].mean(0)) / x[kept].std(0).clip(1e-8)
        targets = (targets - y[kept].mean()) / y[kept].std()
        return torch.tensor(inputs).float(), torch.tensor(targets).float()

    parts = standard(x[kept], y[kept]), standard(x[held], y[held]), standard(test_x, test_y)
    return *parts, float(np.log(y[kept].std()))


def table_network(name: str, rows: Rows, seed: int, member: int = 0) -> nn.Module:
    """Two hidden layers of 50 units, under a standard normal prior for noise of 0.15."""
    torch.manual_seed(100 * member + seed)
    net, decay = dense(rows[0].shape[1], 50, 50, 1), 2 * 0.15**2 / len(rows[1])
    return trained(f"{name},{seed},{member}", net, rows, 1500, decay=decay)
