"""``LinearisedProgram``: a lifted network whose outputs have a linearisation's spread."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.targets import Targets
from .._core.tensors import Data
from ..network.doubt import Doubt, Look, Reading
from ..network.jacobians import linearised
from ..network.lifted import LiftedModel
from ..network.likelihood import Part
from .program import DirectProgram, Sample
from .record import FitRecord


class LinearisedProgram(DirectProgram):
    """Looks at each batch once through the ``doubt``'s anchor, and widens every draw by that.

    A retrofit's draws of the weights need no widening, and act through the linearisation instead.
    """

    def __init__(self, model: LiftedModel, record: FitRecord, doubt: Doubt) -> None:
        super().__init__(model, record)
        self.doubt, self.caveat = doubt, doubt.caveat
        doubt.follow(self.place)
        with torch.inference_mode(False):
            self._anchor = self.place(doubt.values)
        self._seen: tuple[Data, Look, Reading] | None = None
        self._is_anchor: dict[int, bool] = {}
        self._sample: Sample | None = None
        self._bare: tuple[Data, tuple[Distribution, Targets | None]] | None = None

    def look(
        self,
        x: Data,
        values: Mapping[str, Tensor] | None = None,
        varying: Collection[str] = (),
        rows: int | None = None,
    ) -> Look:
        """One pass of the anchor, or of other ``values``, of which some are ``varying``."""
        evaluation, varying = self.evaluation, () if self.doubt.needs_gradients else varying

        def run(x: Data, around: AbstractContextManager[object]) -> Data:
            return evaluation(values or self._anchor, x, varying, self.head.tensor_of, around)

        with evaluation.running():
            return self.doubt.look(evaluation.runner, self.head, run, x, rows)

    def output(self, sample: Sample, x: Data, raw: bool) -> Data:
        doubt = self.doubt
        self._sample = None if raw or (doubt.is_retrofit and not sample.is_marginal) else sample
        if self._sample is None and doubt.is_linear:
            output = linearised(self.evaluation.runner, self.values(sample), x)
            return output if raw else self.head.tensor_of(output)
        if self._sample is None:
            return super().output(sample, x, raw)
        same = sample.is_marginal or self._draws_the_anchor(sample)
        if self._seen is None or self._seen[0] is not x:
            values = self.values(sample) if sample.is_marginal else None
            look = self.look(x, values, (*sample.varying, *sample.statistics) if same else ())
            with self.evaluation.running():
                self._seen = x, look, doubt.reading(look, self.head)
        return self._seen[1].output if same else super().output(sample, x, raw)

    def _draws_the_anchor(self, sample: Sample) -> bool:
        """Whether this is the first draw of a default call, whose pass the look can serve."""
        if sample.seed == 0 and 0 not in self._is_anchor:
            apart = self.apart(sample)
            self._is_anchor[0] = apart.keys() == self._anchor.keys() and all(
                torch.equal(value, self._anchor[name]) for name, value in apart.items()
            )
        return self._is_anchor.get(sample.seed, False)

    def apart(self, sample: Sample) -> dict[str, Tensor]:
        """The draw's values that are not the network's own."""
        own = {name: table[key] for name, ((table, key), *_) in self.model.bind().places.items()}
        values = self.values(sample).items()
        return {k: v for k, v in values if k not in own or not torch.equal(v, own[k])}

    def read(self, part: Part, *, check: bool = True) -> tuple[Distribution, Targets | None]:
        site = next(site for site, head in self.head.heads().items() if head is part.head)
        if self._sample is None or self._seen is None or site not in self.doubt.heads:
            return super().read(part, check=check)
        if self._bare is None or self._bare[0] is not part.output:
            self._bare = part.output, super().read(part, check=check)
        (distribution, y), spread = self._bare[1], self._seen[2].spreads[site]
        normal = self._sample.normal
        return self.doubt.heads[site].applied(spread, distribution, part.head, normal), y

    def unfamiliarity(self) -> Tensor | None:
        if self._seen is None or self.doubt.familiarity is None or not self._seen[1].features:
            return None
        return self.doubt.familiarity(self._seen[1].features, self._seen[2].doubt)
