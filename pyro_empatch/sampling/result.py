"""``Chains``: what ``sample`` returns."""

from collections.abc import Mapping
from types import SimpleNamespace

from pyro.infer.mcmc.util import print_summary, select_samples
from torch import Tensor

from .._core.batches import Arguments
from .._core.tensors import on_cpu
from ..prediction.fit import Fit
from .convergence import convergence


class Chains:
    """Draws from the posterior, which go wherever a finished Pyro ``MCMC`` does.

    :ivar converged: whether every latent has its R-hat and effective size, with few divergences.
    :ivar problem: otherwise, what is wrong.
    :ivar sample_stats: ArviZ's statistics of each transition, as [chains, draws].
    :ivar guide: the posterior guide that they started from.
    """

    def __init__(
        self,
        fit: Fit,
        args: Arguments,
        samples: dict[str, Tensor],
        sample_stats: dict[str, Tensor],
        problem: str | None,
    ) -> None:
        self.model, self.guide, self.fit_record = fit.model, fit.guide, fit.record
        self.sample_stats, self.problem, self.converged = sample_stats, problem, problem is None
        self.num_chains, self.num_samples = sample_stats["diverging"].shape
        # ArviZ's from_pyro reads the model and its arguments here.
        self.kernel, self._args, self._kwargs = (
            SimpleNamespace(model=fit.model),
            args,
            dict[str, object](),
        )
        self._samples = samples

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False
    ) -> dict[str, Tensor]:
        """Each latent's draws, or ``num_samples`` random ones of them, as ``MCMC`` gives them.

        :param group_by_chain: keep the chains as a first dimension.
        """
        return select_samples(self._samples, num_samples, group_by_chain)

    @on_cpu
    def diagnostics(self) -> dict[str, Mapping[str, Tensor | list[int]]]:
        """Each latent's ``n_eff`` and ``r_hat``, and each chain's ``divergences``."""
        by_site: dict[str, Mapping[str, Tensor | list[int]]] = {}
        for name, draws in self._samples.items():
            r_hat, bulk, _ = convergence(draws.cpu().reshape(*draws.shape[:2], -1))
            by_site[name] = {
                "n_eff": bulk.view(draws.shape[2:]),
                "r_hat": r_hat.view(draws.shape[2:]),
            }
        rows = enumerate(self.sample_stats["diverging"])
        return by_site | {
            "divergences": {
                f"chain {i}": diverging.nonzero()[:, 0].tolist() for i, diverging in rows
            }
        }

    def summary(self, prob: float = 0.9) -> None:
        """Print Pyro's table of the latents, and whether the chains have converged."""
        print_summary(self._samples, prob)
        print(self)

    def __repr__(self) -> str:
        divergences = int(self.sample_stats["diverging"].sum())
        return (
            f"{self.num_chains} chains of {self.num_samples:,} draws, with {divergences} "
            f"divergences. {self.problem or 'They have converged.'}"
        )
