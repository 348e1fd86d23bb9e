"""``Draws``: the one way to ask any fit for draws, and for what they predict."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from .._core.batches import Arguments
from .._core.tensors import Keywords, Nest
from .._program.calling import lifted_in, placement_of
from .._program.direct import DirectProgram, program_of
from .._program.program import Conditional, Sample
from ..network.likelihood import Likelihood
from .fit import Fit, Share
from .request import Request, check_num_samples

_CACHED_SCALARS = 2**22


class Draws:
    """One call's draws from a ``fit``. Every batch meets the same ones.

    :param num_samples: by default the fit's usual number, which is then ``count``.
    :param equal_weights: make exactly that many, which count alike. Otherwise there may be fewer,
        with unequal weights, where that is exact or better balanced.
    :param balanced: use each component in proportion to its weight, rather than independently.
    :param component: draw only this component, and unless it is ``noisy`` once, at its mean.
    :param unfamiliarity: let the draws bring the rows' out-of-distribution score.
    """

    def __init__(
        self,
        fit: Fit,
        num_samples: int | None = None,
        *,
        seed: int = 0,
        equal_weights: bool = False,
        balanced: bool = True,
        component: int | None = None,
        noisy: bool = True,
        unfamiliarity: bool = False,
    ) -> None:
        self.fit, self.place = fit, placement_of(fit.model)
        self.count = fit.usual_draws() if num_samples is None else num_samples
        check_num_samples(self.count)
        request = Request(
            seed, self.count, equal_weights, balanced, component, noisy, unfamiliarity
        )
        self.members = [MemberDraws(share) for share in fit.divide(request)]
        lifted = lifted_in(fit.model)
        self._heads = {} if lifted is None else lifted.likelihood.heads()

    def head(self, site: str | None) -> Likelihood | None:
        """A lifted model's likelihood at ``site``, or its first."""
        return self._heads.get(site or next(iter(self._heads), ""))

    def sites(self, args: Arguments) -> list[str]:
        """A lifted model's heads that its network gives in evaluation."""
        first = self.members[0]
        if not isinstance(first.program, DirectProgram):
            return list(self._heads)
        return list(next(first.program.passes(first.samples(args, {}), args)).parts)

    def samples(
        self, args: Arguments = (None,), kwargs: Keywords | None = None
    ) -> Iterator[Sample]:
        """Each draw of the latents. A lifted model's need no arguments."""
        for member in self.members:
            yield from member.samples(args, kwargs or {})

    def conditionals(self, args: Arguments, site: str | None = None) -> Iterator[Conditional]:
        """For one batch, each draw's weight and distribution, and the targets if there are any."""
        head, rest = self.head(None), args[1:]
        rest = self.place.precise(rest) if head is None else head.placed(rest, self.place)
        args = (*self.place(args[:1]), *rest)
        for member in self.members:
            yield from member.program.conditionals(member.samples(args, {}), args, site)

    def outputs(self, args: Arguments) -> Iterator[Nest]:
        """For one batch, what a plain lifted network returns under each draw."""
        for member in self.members:
            program = cast(DirectProgram, member.program)
            x, _ = program.placed(args)
            for sample in member.samples(args, {}):
                yield program.output(sample, x)


class MemberDraws:
    """The draws of one fit that has a model of its own, and the ``program`` that runs it."""

    def __init__(self, share: Share) -> None:
        self.fit, self._share = share.fit, share
        self.fit.check_state()
        self.posthoc = self.fit.posthoc()
        if self.posthoc is not None and not share.request.unfamiliarity:
            self.posthoc = self.posthoc.for_widening()
        if self.posthoc is not None and self.posthoc.is_posterior and share.request.equal_weights:
            self.posthoc = None  # Its uncertainty will be in the weights, and not on the outputs.
        self.program = program_of(self.fit.model, self.fit.record, self.posthoc)
        self._cache: list[Sample] = []

    def samples(self, args: Arguments, kwargs: Keywords) -> Iterator[Sample]:
        """The draws. Those that do not depend on the data are kept for the next batch, if small."""
        if self._cache:
            yield from self._cache
            return
        kept, scalars = [], 0.0
        for sample in self._fresh(args, kwargs):
            varying = (sample.values[name].numel() for name in sample.varying)
            scalars += sum(varying) if sample.trace is None else math.inf
            if scalars <= _CACHED_SCALARS:
                kept.append(sample)
            yield sample
        if scalars <= _CACHED_SCALARS:
            self._cache = kept

    def _fresh(self, args: Arguments, kwargs: Keywords) -> Iterator[Sample]:
        _, request, weight, member = self._share
        on_outputs = self.posthoc is not None and self.posthoc.is_posterior and self.fit.is_direct
        if on_outputs:
            at_mean = replace(request, count=1, component=0, noisy=False)
            (mean,) = self.fit.samples(at_mean, self.program, args, kwargs)
            yield replace(mean, weight=weight, member=member, num_output_draws=request.count)
            return
        for sample in self.fit.samples(request, self.program, args, kwargs):
            if member is None:
                yield sample
            else:
                yield replace(sample, weight=weight * sample.weight, member=member)
