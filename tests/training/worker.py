"""Runs that the tests start as real processes: python -m tests.training.worker TASK FOLDER."""

import os
import random
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from pyro_empatch import EnsemblePatchGuide, evaluate, lift

from ..scenarios import classes, classifier, fit, plain_fit, small_net, state_of


class Jittered(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 0.1 * random.random(), y


def resumable(path, seed):
    torch.manual_seed(0)
    data = classes()
    torch.manual_seed(seed)
    random.seed(seed)
    pair = classifier()
    loader = DataLoader(Jittered(*data), 16, shuffle=True)
    options = {"validation": data, "num_samples": 3, "patience": 9, "checkpoint": path}
    history = fit(*pair, loader, epochs=5, **options)
    return state_of(*pair), history


def die_while_writing(folder):
    written = []

    def fsync(handle):
        written.append(handle)
        if len(written) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync
    resumable(folder / "run", 1)


def point_estimate(seed, batch_size):
    torch.manual_seed(0)
    data = classes(41)
    torch.manual_seed(seed)
    pair = classifier(nn.LayerNorm, 41, num_components=1, gains=None)
    optimizer = lambda params: torch.optim.SGD(params, 0.3)  # noqa: E731
    history = fit(*pair, data, epochs=3, batch_size=batch_size, optimizer=optimizer)
    loader = DataLoader(TensorDataset(*data), 8, shuffle=True)
    return state_of(*pair), history.nll, evaluate(*pair, data), evaluate(*pair, loader)


def two_processes(folder):
    rank = int(os.environ["RANK"])
    results = {"point": point_estimate(rank, 8)}
    torch.manual_seed(0)
    data = DataLoader(TensorDataset(*classes()), 8, shuffle=True)
    for name, stop in (("whole", None), ("broken", 1), ("broken", None)):
        torch.manual_seed(rank)
        model, guide = classifier(coupling="element")

        def interrupt(epoch, stop=stop):
            if epoch.number == stop:
                raise KeyboardInterrupt

        try:
            fit(model, guide, data, epochs=3, checkpoint=folder / name, callbacks=[interrupt])
        except KeyboardInterrupt:
            continue
        results[name] = state_of(model, guide)
    try:
        fit(*classifier(), classes(), epochs=1)
    except ValueError as error:
        results["refusal"] = str(error)
    results["drawn"] = guide(None)["3.weight"].detach()
    results["scores"] = evaluate(model, guide, data)
    torch.save(results, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


class Recomputed(nn.Sequential):
    def forward(self, x):
        first, norm, activation, head = self
        return head(activation(checkpoint(norm, first(x), use_reentrant=True)))


def reentrant(folder):
    torch.manual_seed(0)
    model = lift(Recomputed(*small_net(nn.LayerNorm)), "categorical", num_data=40, output="3")
    try:
        plain_fit(model, EnsemblePatchGuide(model), classes(), epochs=1)
    except RuntimeError as error:
        (folder / f"rank{os.environ['RANK']}.txt").write_text(str(error))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]))
