"""``Chains``: what ``sample`` returns."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace

from pyro.infer.mcmc.util import print_summary, select_samples
from torch import Tensor

from .._core.batches import Arguments
from .._core.tensors import on_cpu
from .._program.arguments import Model
from .._program.program import Program, Sample
from .._program.record import FitRecord, Provenance
from .convergence import convergence
from .proposal import Proposal


class Chains:
    """Draws from the posterior, which go wherever a finished Pyro ``MCMC`` does.

    :ivar converged: whether every latent has its R-hat and effective size, with few divergences.
    :ivar problem: otherwise, what is wrong.
    :ivar sample_stats: ArviZ's statistics of each transition, as [chains, draws].
    :ivar guide: the posterior guide that they started from.
    """

    def __init__(
        self,
        model: Model,
        proposal: Proposal,
        args: Arguments,
        samples: dict[str, Tensor],
        sample_stats: dict[str, Tensor],
        problem: str | None,
    ) -> None:
        self.model, self.guide, self.fit_record = model, proposal.own.guide, proposal.own.record
        if proposal.form.discrete or proposal.form.freed:
            first = {name: draws[0, 0] for name, draws in samples.items()}
            self.fit_record = _with_rows_of(self.fit_record, model, first, args)
        self.sample_stats, self.problem, self.converged = sample_stats, problem, problem is None
        self.num_chains, self.num_samples = sample_stats["diverging"].shape
        # ArviZ's from_pyro reads the model and its arguments here.
        self.kernel, self._args, self._kwargs = (
            SimpleNamespace(model=model),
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
    def diagnostics(self) -> dict[str, Mapping[str, Tensor | list[int] | float]]:
        """Each latent's ``n_eff`` and ``r_hat``; each chain's ``divergences`` and acceptance."""
        by_site: dict[str, Mapping[str, Tensor | list[int] | float]] = {}
        for name, draws in self._samples.items():
            r_hat, bulk, _ = convergence(draws.cpu().reshape(*draws.shape[:2], -1))
            by_site[name] = {
                "n_eff": bulk.view(draws.shape[2:]),
                "r_hat": r_hat.view(draws.shape[2:]),
            }
        # ArviZ sorts these keys as text.
        digits = len(str(self.num_chains - 1))
        chains = [f"chain {number:0{digits}}" for number in range(self.num_chains)]
        divergent = (draws.nonzero()[:, 0].tolist() for draws in self.sample_stats["diverging"])
        rates = self.sample_stats["acceptance_rate"].mean(1).tolist()
        return by_site | {
            "divergences": dict(zip(chains, divergent, strict=True)),
            "acceptance rate": dict(zip(chains, rates, strict=True)),
        }

    def summary(self, prob: float = 0.9) -> None:
        """Print Pyro's table of the latents, and whether the chains have converged."""
        print_summary({name: draws * 1.0 for name, draws in self._samples.items()}, prob)
        print(self)

    def __repr__(self) -> str:
        divergences = int(self.sample_stats["diverging"].sum())
        return (
            f"{self.num_chains} chains of {self.num_samples:,} draws, with {divergences} "
            f"divergences. {self.problem or 'They have converged.'}"
        )


def _with_rows_of(
    record: FitRecord, model: Model, draw: Mapping[str, Tensor], args: Arguments
) -> FitRecord:
    """The record, in which those of the ``draw``'s latents that belong to rows are noted."""
    program, rows = Program(model, replace(record, rows=Provenance())), Provenance()
    args = program.place(args)
    trace = program.trace(Sample(program, draw, 1.0, 0, ()), args, {})
    for name in draw:
        trace.nodes[name].update(is_observed=False, infer={})
    rows.note_local_latents(trace, args)
    return replace(record, rows=rows)
