"""The search for modes: ascents from a few starts, and then from the particles of tempered runs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from .gaussian import Ascent, GaussianFit, advance, narrow
from .joint import LogJoint
from .modes import Modes, distinct, masses, same_mode, separate
from .relabelling import Relabelling, find_relabelling
from .tempering import Broad, temper
from .whitening import Affine

_MOST_STARTS, _SEARCH_BYTES, _PATIENCE = 16, 2**23, 30
_SMALL_SIZE, _SMALL_BYTES, _TINY_SIZE = 32, 2**14, 8
"""A model this small gets a tempered run even where all the first ascents agree."""
_RUGGED, _QUICK_WORK = 3, 150
"""With fewer local modes, of which one has the mass, the first run is only a quick check."""
_MOST_RUNS, _LITTLE_NEW = 8, 0.01
"""The runs end with one whose new modes have so little of the mass."""
_FIRST_SEEDS, _SEEDS_A_START, _BLENDS = 6, 32, 1024
_MOST_MODES, _MOST_COVARIANCE_SCALARS = 1024, 2**22
_NEAR_SUMMIT, _LEAST_MASS, _SURPRISE = 0.5, 0.002, 3.0
_NEGLIGIBLE = 12
"""A mode whose ELBO is this far below the best one's has no mass to speak of."""


def find_modes(joint: LogJoint, first: Affine, steps: int, generator: torch.Generator) -> Modes:
    """Rough Gaussians at the modes that have any mass, from ascents of at most so many steps."""
    search = _Search(joint, steps, generator)
    prior_draws = (
        joint.other_starts() if search.width > 2 else joint.start.new_zeros(0, search.size)
    )
    summits = search.climb(search.first_starts(first, prior_draws))
    if not math.isfinite(summits[0].elbo):
        return Modes(summits[:1])
    local_modes = len(separate(joint, summits))
    is_small = search.size <= _SMALL_SIZE and joint.bytes_a_point <= _SMALL_BYTES
    search.add(summits)
    if local_modes > 1 or is_small or search.size <= _TINY_SIZE:
        broad = Broad.around(prior_draws, joint.start)
        is_rugged = local_modes >= _RUGGED or _is_notable(search.fits[1:], search.fits)
        if not is_rugged:
            search.temper(
                joint.within(_QUICK_WORK * max(joint.bytes_a_point / _SMALL_BYTES, 1)),
                broad,
                thorough=False,
            )
        if is_rugged or search.is_finding_more:
            search.temper(joint.within(math.inf), broad, thorough=True)
    return search.modes(joint)


def lone_mode(joint: LogJoint, fit: GaussianFit, draws: Tensor) -> Modes:
    """The modes where no search can be afforded: the one ``fit``, and whether it has copies."""
    relabelling = find_relabelling(joint, fit.gaussian, draws)
    return Modes([fit], is_complete=relabelling is None, relabelling=relabelling)


class _Search:
    """The ``fits`` so far, best first. It can afford ``width`` ascents in one call of the model."""

    def __init__(self, joint: LogJoint, steps: int, generator: torch.Generator) -> None:
        self.joint, self.steps, self.generator, self.size = (
            joint,
            steps,
            generator,
            len(joint.start),
        )
        self.draws = balanced_normals(2 * self.size + 8, self.size, generator)
        affordable = _SEARCH_BYTES // (len(self.draws) * joint.bytes_a_point)
        self.width = min(max(affordable, 4 if self.size <= _SMALL_SIZE else 1), _MOST_STARTS)
        self.most_modes = min(_MOST_MODES, _MOST_COVARIANCE_SCALARS // self.size**2)
        self.seeds_left = _SEEDS_A_START * self.width
        self.fits: list[GaussianFit] = []
        self.relabelling: Relabelling | None = None
        self.log_evidences: list[float] = []
        self.found_by_run: list[GaussianFit] = []

    @property
    def is_finding_more(self) -> bool:
        """Whether the last tempered run, even if it was cut short, added much mass."""
        return _is_notable(self.found_by_run, self.fits)

    @property
    def has_too_many_labellings(self) -> bool:
        return self.relabelling is not None and self.relabelling.labellings > self.most_modes

    def modes(self, joint: LogJoint) -> Modes:
        fits = self.fits[: 1 if self.has_too_many_labellings else self.most_modes]
        is_complete = not (
            self.has_too_many_labellings or self.is_finding_more or len(fits) < len(self.fits)
        )
        evidences = torch.tensor(self.log_evidences or [-math.inf])
        mean = float(evidences.logsumexp(0)) - math.log(len(evidences))
        shares = masses(joint, fits, self.generator)
        count = int((shares.flip(0).cumsum(0) > _LEAST_MASS).sum())
        kept = shares[:count] / shares[:count].sum()
        return Modes(fits[:count], kept, is_complete, self.relabelling, mean)

    def first_starts(self, first: Affine, prior_draws: Tensor) -> list[Affine]:
        """After the ``first``, half come from the prior, and half from within 2 of the model's."""
        start, shape = self.joint.start, (_MOST_STARTS // 2, self.size)
        near = 4 * torch.rand(shape, generator=self.generator, dtype=torch.float64) - 2
        others = [start + sign * offset for offset in near for sign in (1, -1)]
        prior_draws = prior_draws[prior_draws.isfinite().all(1)]
        unit = (prior_draws - start).abs().mean(0).add(1e-30)
        drawn = _far_apart(start[None], prior_draws, unit, (self.width - 1) // 2)
        return [first, *map(narrow, [*drawn, *others])][: self.width]

    def climb(self, starts: Sequence[Affine]) -> list[GaussianFit]:
        """The best ascent's end, and those of the others that are at a summit, best first.

        One that could not come near the best ends early.
        """
        ascents = [Ascent(start, self.draws, 1e-2) for start in starts]
        for _ in range(self.steps):
            advance(self.joint, [ascent for ascent in ascents if not ascent.done])
            ascents = [ascents[i] for i in distinct([ascent.best for ascent in ascents])]
            ended = [*self.fits[:1], *(ascent.best for ascent in ascents if ascent.done)]
            least = max((fit.elbo for fit in ended), default=-math.inf) - _NEGLIGIBLE
            for ascent in ascents:
                ascent.done |= ascent.best.elbo + _PATIENCE * ascent.recent_gain < least
            if all(ascent.done for ascent in ascents):
                break
        return [
            ascents[0].best,
            *(each.best for each in ascents[1:] if each.promise < _NEAR_SUMMIT),
        ]

    def add(self, summits: Sequence[GaussianFit]) -> list[GaussianFit]:
        """Keep those that are new modes with some mass, and their relabellings; return them."""
        new = []
        for summit in summits:
            best = self.fits[0].elbo if self.fits else -math.inf
            leads = summit.elbo > best + 1
            if not (leads or (summit.converged and summit.elbo > best - _NEGLIGIBLE)):
                continue
            if (twin := same_mode(self.joint, summit.gaussian, self.fits)) is not None:
                if not leads:
                    continue
                del self.fits[twin]
            if leads:
                self.relabelling = find_relabelling(self.joint, summit.gaussian, self.draws)
            copies = [summit]
            if self.relabelling is not None and not self.has_too_many_labellings:
                gaussians = self.relabelling.copies(self.joint, summit.gaussian, self.draws)
                copies = [replace(summit, gaussian=gaussian) for gaussian in gaussians]
                copies = [copies[i] for i in distinct(copies)]
            new += copies if twin is None else []
            fits = sorted([*self.fits, *copies], key=lambda fit: -fit.elbo)
            self.fits = [fit for fit in fits if fit.elbo > fits[0].elbo - _NEGLIGIBLE]
            if len(self.fits) > self.most_modes:
                break
        return new

    def temper(self, joint: LogJoint, broad: Broad, *, thorough: bool) -> None:
        """Add the modes that tempered runs show, while the ``joint``'s allowance lasts.

        Each run is a fresh test of the modes so far. A ``thorough`` search has at least two.
        """
        self.joint = joint
        with suppress(TimeoutError):
            for run in range(_MOST_RUNS if thorough else 1):
                if (particles := temper(joint, broad, self.generator, thorough=thorough)) is None:
                    return
                self.log_evidences.append(particles.log_evidence)
                self.found_by_run = []
                self.explain(particles.points, particles.widths)
                while not self.is_spent and self.explain(self.blends(), particles.widths):
                    pass
                if self.is_spent or (run > 0 and not self.is_finding_more):
                    return

    @property
    def is_spent(self) -> bool:
        is_full = self.has_too_many_labellings or len(self.fits) > self.most_modes
        return is_full or self.seeds_left <= 0

    def blends(self) -> Tensor:
        """Points a + b − c for random modes, where the density is about as high as at those.

        Parts of a model that each have their own modes multiply them, beyond what particles reach.
        """
        locs = torch.stack([fit.gaussian.loc for fit in self.fits])
        if len(locs) < 3:
            return locs[:0]
        a, b, c = locs[torch.randint(len(locs), (3, _BLENDS), generator=self.generator)]
        log_prob = self.joint(torch.cat([locs[:1], blends := a + b - c]), grad=False).log_prob
        return blends[log_prob[1:] > log_prob[0] - _NEGLIGIBLE]

    def explain(self, points: Tensor, widths: Tensor) -> bool:
        """Add the modes, of about these ``widths``, that ascents reach from uncovered ``points``.

        The ascents come in growing batches, until one finds nothing. Returns whether any was new.
        """
        log_prob = self.joint(points, grad=False).log_prob if len(points) else points[:, 0]
        latest, known, count = self.fits, len(self.found_by_run), _FIRST_SEEDS
        while latest:
            for fit in latest:
                is_left = ~_explains(fit, points, log_prob)
                points, log_prob = points[is_left], log_prob[is_left]
            if not len(points):
                break
            highest = points[log_prob.argmax()]
            locs = torch.stack([highest, *(fit.gaussian.loc for fit in self.fits)])
            seeds = [highest, *_far_apart(locs, points, widths, count - 1, 2 * self.size + 16)]
            latest = self.add(self.climb([narrow(seed, widths) for seed in seeds]))
            self.found_by_run += latest
            count, self.seeds_left = 2 * count, self.seeds_left - len(seeds)
            if self.is_spent:
                break
        return len(self.found_by_run) > known


def _explains(fit: GaussianFit, points: Tensor, log_prob: Tensor) -> Tensor:
    """Which points the fit covers, at about their density: a wide one may span a narrow peak."""
    squares, size = fit.gaussian.invert(points).square().sum(1), points.shape[1]
    log_q = -(squares + size * math.log(2 * math.pi)) / 2 - fit.gaussian.log_det()
    return fit.gaussian.covers(points) & (log_prob - log_q < fit.elbo + _SURPRISE + size**0.5)


def _is_notable(part: Sequence[GaussianFit], whole: Sequence[GaussianFit]) -> bool:
    """Whether some fits have more than a little of the mass of all, going by their ELBOs."""
    own, total = (sum(math.exp(fit.elbo - whole[0].elbo) for fit in fits) for fits in (part, whole))
    return own > _LITTLE_NEW * total


def _far_apart(
    known: Tensor, points: Tensor, unit: Tensor, count: int, least_square: float = 0
) -> list[Tensor]:
    """Up to ``count`` points, each as far as can be from the ``known`` and from those before it.

    Its squared distance from them, in ``unit``, has to exceed the ``least_square``.
    """
    chosen: list[Tensor] = []
    gaps = torch.cdist(points / unit, known / unit).amin(1)
    while len(chosen) < count and (gaps.square() > least_square).any():
        chosen.append(points[gaps.argmax()])
        gaps = gaps.minimum(((points - chosen[-1]) / unit).norm(dim=1))
    return chosen
