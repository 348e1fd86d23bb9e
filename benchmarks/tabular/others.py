"""A Gaussian process and NGBoost, each with two candidates."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from .scoring import Fitted, Pair, Predictor, calibrated

HYPER_ROWS = 1200


def _kernel(smooth: bool, logs: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """``logs`` are those of the noise, the amplitude and each input's length scale."""
    a, b = a / logs[2:].exp(), b / logs[2:].exp()
    squares = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
    if smooth:
        return (2 * logs[1] - squares / 2).exp()
    distance = (3 * squares.clamp_min(1e-18)).sqrt()
    return (1 + distance) * (2 * logs[1] - distance).exp()


def _factor(smooth: bool, floor: float, logs: Tensor, x: Tensor) -> Tensor:
    covariance = _kernel(smooth, logs, x, x).clone()
    covariance.diagonal().add_((2 * logs[0]).exp() + floor**2)
    return covariance


def _conditioned(smooth: bool, floor: float, logs: Tensor, data: Pair) -> Predictor:
    x, y = (tensor.double() for tensor in data)
    lower = torch.linalg.cholesky(_factor(smooth, floor, logs, x))
    whitened = torch.linalg.solve_triangular(lower, y[:, None], upper=False)

    def predict(new: Tensor) -> Pair:
        cross = torch.linalg.solve_triangular(
            lower, _kernel(smooth, logs, x, new.double()), upper=False
        )
        variance = (2 * logs[:2]).exp().sum() - cross.square().sum(0)
        return whitened.T @ cross, variance.clamp_min(1e-12).sqrt()[None]

    return predict


def gaussian_process(train: Pair, held: Pair, floor: float) -> Iterator[Fitted]:
    """Squared-exponential or Matérn 3/2, with length scales by the marginal likelihood."""
    from scipy.optimize import minimize

    x, y = (tensor[:HYPER_ROWS].double() for tensor in train)

    def loss(given: np.ndarray, smooth: bool) -> tuple[float, np.ndarray]:
        logs = torch.tensor(given, requires_grad=True)
        covariance = _factor(smooth, floor, logs, x)
        inverse = torch.cholesky_inverse(lower := torch.linalg.cholesky(covariance.detach()))
        solved = inverse @ y
        covariance.backward((inverse - solved.outer(solved)) / 2)
        return float(y @ solved / 2 + lower.diagonal().log().sum()), logs.grad.numpy()

    start = np.array([math.log(0.3), 0, *[math.log(x.shape[1]) / 2] * x.shape[1]])
    bounds = [(-7, 1), (-3, 4), *[(-4, 7)] * x.shape[1]]
    for smooth in (True, False):
        best = minimize(
            loss, start, (smooth,), jac=True, bounds=bounds, options={"maxiter": 40, "ftol": 1e-5}
        )
        fit = partial(_conditioned, smooth, floor, torch.tensor(best.x))
        predictor = fit(train)
        yield Fitted(predictor, calibrated(predictor(held[0]), held[1], floor), fit, fit)


def _boosted(
    depth: int, rounds: int, data: Pair, held: Pair | None = None
) -> tuple[Predictor, int]:
    from ngboost import NGBRegressor

    tree = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=3, random_state=0)
    options = {"learning_rate": 0.04, "minibatch_frac": 0.7, "verbose": False, "random_state": 0}
    model = NGBRegressor(Base=tree, n_estimators=rounds, **options)
    watched = [] if held is None else [tensor.numpy() for tensor in held]
    model.fit(*(tensor.numpy() for tensor in data), *watched)
    if held is not None:  # The round that does best once its scale is calibrated, as it will be.
        errors = (
            np.log(np.mean(((watched[1] - d.loc) / d.scale) ** 2)) / 2 + np.log(d.scale).mean()
            for d in model.staged_pred_dist(watched[0])
        )
        rounds = int(np.argmin(list(errors))) + 1

    def predict(x: Tensor) -> Pair:
        predictive = model.pred_dist(x.numpy(), max_iter=rounds)
        return torch.tensor(predictive.loc)[None], torch.tensor(predictive.scale)[None]

    return predict, rounds


def ngboost(train: Pair, held: Pair, floor: float) -> Iterator[Fitted]:
    for depth in (3, 6):
        predictor, rounds = _boosted(depth, 1500 // depth, train, held)

        def fit(data: Pair, depth: int = depth, rounds: int = rounds) -> Predictor:
            return _boosted(depth, rounds, data)[0]

        yield Fitted(predictor, calibrated(predictor(held[0]), held[1], floor), fit, fit)
