"""A trained classifier's NLL, and how well each score tells unfamiliar inputs."""

from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional

import pyro_empatch as ep

from .bands import loader
from .tasks import CLASSIFIERS, Classifier, run

_TEMPERATURES = torch.logspace(-1.2, 1.2, 97)
_NEIGHBOURS = (1, 5, 20)


def _auroc(usual: Tensor, strange: Tensor) -> float:
    return roc_auc_score([0] * len(usual) + [1] * len(strange), torch.cat([usual, strange]))


def _aurocs(task: Classifier, scores: dict[str, Tensor]) -> dict[str, float]:
    return {name: _auroc(scores["test"], scores[name]) for name in task.unfamiliar}


def _temperature(logits: Tensor, y: Tensor) -> Tensor:
    return min(_TEMPERATURES, key=lambda t: functional.cross_entropy(logits / t, y))


def _laplace(head: nn.Module, features: dict[str, Tensor], task: Classifier) -> dict[str, float]:
    """The last layer with KFAC, and 100 draws. Held-out rows choose the prior."""
    from laplace import Laplace

    fitted = Laplace(nn.Sequential(nn.Flatten(), head), "classification", "last_layer", "kron")
    fitted.fit(loader((features["train"], task.train[1])))
    both = torch.cat([features["held"], features["test"]])

    def log_probs(precision: Tensor) -> tuple[Tensor, ...]:
        fitted.prior_precision = precision
        probs = fitted(both, pred_type="nn", link_approx="mc", n_samples=100)
        return probs.clamp_min(1e-30).log().tensor_split([len(features["held"])])

    by_precision = [log_probs(precision) for precision in torch.logspace(-1, 4, 11)]
    cooled = [
        (held / (t := _temperature(held, task.held[1])), test / t) for held, test in by_precision
    ]
    best = (
        min(candidates, key=lambda pair: functional.cross_entropy(pair[0], task.held[1]))[1]
        for candidates in (by_precision, cooled)
    )
    scores = (float(functional.cross_entropy(test, task.test[1])) for test in best)
    return dict(zip(("laplace", "laplace and temperature"), scores, strict=True))


def baselines(name: str, folder: Path, seed: int) -> dict[str, dict[str, object]]:
    """All from the inputs of the output layer. Each score has its best setting for the test."""
    task = CLASSIFIERS[name](folder, seed)
    inputs = {"train": task.train[0], "held": task.held[0], "test": task.test[0]} | task.unfamiliar
    features = {part: run(task.net[:-1], x) for part, x in inputs.items()}
    logits, labels = {part: run(task.net[-1], f) for part, f in features.items()}, task.train[1]
    temperature, known = _temperature(logits["held"], task.held[1]), features["train"]
    nll = {
        method: float(functional.cross_entropy(logits["test"] / t, task.test[1]))
        for method, t in (("plain", 1.0), ("temperature", temperature))
    }
    nll |= _laplace(task.net[-1], features, task)
    means = torch.stack([known[labels == label].mean(0) for label in labels.unique()])
    values, axes = torch.linalg.eigh((known - means[labels]).T.cov())
    parts, unit = ["test", *task.unfamiliar], functional.normalize

    def mahalanobis(part: str, ridge: float) -> Tensor:
        white = axes / (values.clamp_min(0) + ridge * values.mean()).sqrt()
        return torch.cdist(features[part] @ white, means @ white).amin(1)

    scores = {
        "entropy": (
            lambda p, t: torch.special.entr((logits[p] / t).softmax(1)).sum(1),
            (1, temperature),
        ),
        "energy": (lambda p, t: -(logits[p] / t).logsumexp(1), (1, temperature)),
        "Mahalanobis": (mahalanobis, (1e-4, 1e-2, 1)),
        "nearest neighbours": (
            lambda p, k: torch.cdist(unit(features[p]), unit(known)).kthvalue(k, 1).values,
            _NEIGHBOURS,
        ),
    }
    auroc = {
        method: max(
            (_aurocs(task, {part: score(part, setting) for part in parts}) for setting in settings),
            key=lambda aurocs: sum(aurocs.values()),
        )
        for method, (score, settings) in scores.items()
    }
    return {"nll": nll, "auroc": auroc}


def ours(
    name: str, folder: Path, seed: int, held: bool, tuning: bool = False, **options: str
) -> dict[str, object]:
    task = CLASSIFIERS[name](folder, seed, tuning)
    holdout = task.held if held else None
    pair = ep.retrofit(task.net, "categorical", task.train, holdout, progress=False, **options)
    inputs = {"test": task.test[0]} | task.unfamiliar
    predictions = {part: ep.predict(*pair, x) for part, x in inputs.items()}
    usual, some = predictions["test"].unfamiliarity, task.test[0][:300]
    rescaled = {
        "times 255": 255 * some,
        "over 255": some / 255,
        "renormalised": task.renormalise(some),
    }
    scores = {name: ep.predict(*pair, x).unfamiliarity for name, x in rescaled.items()}
    return {
        "rescaled": {name: _auroc(usual, strange) for name, strange in scores.items()},
        "nll": -float(predictions["test"].log_prob(task.test[1]).mean()),
        "auroc": _aurocs(
            task, {part: prediction.unfamiliarity for part, prediction in predictions.items()}
        ),
        "false alarms": float((predictions["test"].unfamiliarity > 0.95).float().mean()),
    }
