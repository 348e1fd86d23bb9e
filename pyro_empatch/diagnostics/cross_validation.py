"""``loo``: Pareto-smoothed leave-one-out cross-validation, with exact refits where that fails."""

import math
import warnings
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._core.batches import Arguments
from .._core.processes import Seed, seed_from, seeded, shared_seed
from .._core.tensors import Data, lengths_in
from .._program.arguments import Model
from .._program.calling import placement_of
from .._program.program import Program, Sample
from ..prediction.batches import whole_data
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from ..sampling.evidence import Evidence
from ..sampling.leaving_out import Refitter
from ..sampling.proposal import Proposal
from ..sampling.running import sample
from .exporting import to_arviz
from .groups import Exported, is_arviz_1, safe_name
from .outcome import Outcome, add_log_likelihood

_UNTRUSTED_ERROR = 0.5


@torch.no_grad()
def loo(
    model: Model,
    draws: Source,
    data: Data = (),
    *,
    site: str | None = None,
    max_refits: int = 50,
    seed: Seed | None = None,
    progress: bool = True,
) -> Exported:
    """ArviZ's pointwise result of ``az.loo``, with each row whose Pareto k is too high refitted.

    Such a row's value comes from new chains on the other rows, which start from the fit. Its k is
    then 0, as after ``az.reloo``. Any ``pyro.param`` keeps its fitted value.

    :param draws: the result of ``sample``, a finished ``MCMC``, or ArviZ's export of one. Given a
        guide, it runs ``sample`` first.
    :param data: the model's arguments, as for the fit.
    :param max_refits: the most rows to refit. With more, it raises before it refits any.
    """
    with warnings.catch_warnings(action="ignore"):  # ArviZ's news.
        import arviz

    with seeded(shared_seed() if seed is None else seed_from(seed)):
        fit = resolve(model, draws)
        if fit.stored_samples() is None:
            fit = resolve(model, sample(model, data, guide=draws, progress=progress))
        batches = whole_data(fit, data, None)
        if len(batches) > 1:
            batches = whole_data(fit, data, sum(max(lengths_in(args)) for args in batches))
        exported = to_arviz(fit.model, fit.guide, *batches[0], constant_data=False, log_prior=False)
        site = _scored_site(exported, site)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto")
            result = arviz.loo(exported, pointwise=True, var_name=safe_name(site))
        rows = np.flatnonzero(~(result.pareto_k.values <= result.good_k))
        if len(rows) > max_refits:
            raise ValueError(
                f"{len(rows)} rows have a Pareto k above {result.good_k:.2f}, and max_refits is "
                f"{max_refits}. Raise that, or cross-validate by folds."
            )
        if not len(rows):
            return result
        by_draw = exported.log_likelihood[safe_name(site)].values
        by_draw = torch.from_numpy(by_draw.reshape(*by_draw.shape[:2], -1)).double()
        proposal = Proposal(fit, batches)
        terms = _LeftOutTerms(proposal, placement_of(fit.model)(batches[0]), site)
        with proposal.log_joint() as joint:
            refitter = Refitter(proposal, joint)
            refits = [
                refitter.left_out(terms.of_row(row), by_draw[..., row])
                for row in tqdm(rows, "Refitting", unit=" rows", disable=not progress)
            ]
    if unsure := [
        int(row)
        for row, refit in zip(rows, refits, strict=True)
        if not refit.se <= _UNTRUSTED_ERROR
    ]:
        warnings.warn(
            f"The refits without the rows {unsure[:5]} did not converge, so they are rough.",
            stacklevel=3,
        )
    return _with_refits(result, rows, refits)


def _scored_site(exported: Exported, site: str | None) -> str:
    scored = list(exported["log_likelihood"].data_vars) if "log_likelihood" in exported else []
    if site is None and len(scored) == 1:
        return scored[0]
    if site is None or safe_name(site) not in scored:
        raise ValueError(
            f"loo needs one site with a log-likelihood for each row, and the model has {scored}. "
            "Pass the data with their observations, and site= if there are several."
        )
    return site


class _LeftOutTerms:
    """The terms of one ``site``'s pointwise log-likelihood, as functions of the latents."""

    def __init__(self, proposal: Proposal, args: Arguments, site: str) -> None:
        self.program, self.args = Program(proposal.form.model, proposal.own.record), args
        draw = {
            name: values[0] for name, values in proposal.constrained(proposal.draw(1)[0]).items()
        }
        with warnings.catch_warnings(action="ignore"):
            outcome = self._outcome(draw)
        if not outcome.log_likelihood:
            raise ValueError(
                "Some rows need a refit, and loo cannot make one where rows share a discrete "
                "latent. Use az.loo, or cross-validate by folds."
            )
        self.site = next(name for name in outcome.counted if safe_name(name) == safe_name(site))
        self.places = outcome.counted[self.site].flatten().nonzero()[:, 0].tolist()

    def of_row(self, row: int) -> Callable[[Mapping[str, Tensor]], Tensor]:
        """The term at that place among those that ArviZ was given."""
        return lambda values: (
            self._outcome(values).log_likelihood[self.site].flatten()[self.places[row]]
        )

    def _outcome(self, values: Mapping[str, Tensor]) -> Outcome:
        outcome, draw = Outcome(), Sample(self.program, values, 1.0, 0, tuple(values))
        add_log_likelihood(outcome, draw, self.args, {})
        return outcome


def _with_refits(result: Exported, rows: np.ndarray, refits: list[Evidence]) -> Exported:
    """ArviZ's result with these rows' values replaced, and its totals to match."""
    pointwise, total, penalty = (
        ("elpd_i", "elpd", "p") if is_arviz_1() else ("loo_i", "elpd_loo", "p_loo")
    )
    values, shapes = getattr(result, pointwise).values, result.pareto_k.values
    trusted = np.array([refit.se <= _UNTRUSTED_ERROR for refit in refits])
    values.flat[rows], shapes.flat[rows[trusted]] = [refit.estimate for refit in refits], 0
    changes = {
        penalty: getattr(result, penalty) + getattr(result, total) - values.sum(),
        total: values.sum(),
        "se": math.sqrt(values.size * values.var()),
        "warning": not trusted.all(),
    }
    for name, value in changes.items():
        setattr(result, name, value)
    return result
