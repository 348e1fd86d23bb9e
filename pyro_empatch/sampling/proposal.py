"""``Proposal``: any guide, or stored draws, as the start of exact inference on its model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoCallable, AutoGuide, AutoGuideList
from torch import Tensor

from .._core.batches import Arguments
from .._core.foreign import whole_plates
from .._core.processes import seeded, shared_seed
from .._core.tensors import Keywords, default_device, lengths_in
from .._program.arguments import Model
from .._program.calling import placement_of
from .._program.site import Site, flatten
from .._program.traces import sample_nodes
from ..guide.guide import EnsemblePatchGuide
from ..guide.setting_up import set_up_guide
from ..network.store import undisturbed
from ..posterior.gaussian import START_SCALE, narrow
from ..posterior.joint import LogJoint
from ..posterior.modes import same_mode
from ..posterior.solve import Effort, Solution, modes_round, solve
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .coordinates import chain_start
from .forms import SampledForm, sampled_form
from .start import ChainStart

_TYPICAL_DRAWS = 4
_START_DRAWS, _MOST_SINGLE_DRAWS = 200, 3000
"""So many draws place the start. A guide that cannot make them together makes at most so many."""


def private_posterior(model: Model) -> EnsemblePatchGuide:
    """A posterior guide that leaves alone any fit which waits in Pyro's store."""
    guide = EnsemblePatchGuide.posterior(model)
    guide.state.heeds_store = False
    return guide


class Proposal:
    """The draws of a ``fit``, beside its model's log joint on these ``batches``.

    Chains and the evidence need a posterior guide's coordinates. Those are in ``components``, which
    belong to ``own``: the fit itself if it is such a guide, and otherwise one that is made for it.
    That guide's model is in the ``form`` for chains.
    """

    def __init__(
        self,
        fit: Fit,
        batches: Sequence[Arguments],
        kwargs: Keywords | None = None,
        form: SampledForm | None = None,
    ) -> None:
        if len(fit.members) > 1:
            raise TypeError("An ensemble is no approximation of one posterior. Pass one member.")
        self.fit, self._batches, self._kwargs = fit, batches, kwargs or {}
        self._args, self.own = placement_of(fit.model)(batches[0]), fit
        if fit.components is not None:
            set_up_guide(fit.guide, self._args, self._kwargs)
        with fit.record.params.in_store():
            self.form = form or sampled_form(fit.model, self._args, self._kwargs)
        if form is None and fit.posterior is not None:  # Its latents are settled.
            if not self.form.has_latents(fit.posterior.sites):
                self.form = replace(self.form, model=fit.model, freed=())
            elif self.form.model is not fit.model:
                self.fit = self.own = resolve(self.form.model, fit.guide)
        if fit.posterior is None:
            self.own = resolve(self.form.model, private_posterior(self.form.model))
            self.own.record.params, self.own.record.columns = fit.record.params, fit.record.columns
            with fit.record.params.in_store():
                set_up_guide(self.own.guide, self._args, self._kwargs)
        assert self.own.posterior is not None
        self.components = self.own.posterior

    @property
    def is_ours(self) -> bool:
        """Whether the fit is a posterior guide itself."""
        return self.own is self.fit

    @contextmanager
    def log_joint(self) -> Iterator[LogJoint]:
        """The model's density, in the precision that it needs where the draws lie."""
        with self.own.log_joint(self._batches, self._kwargs) as joint:
            with seeded(0):
                typical = self.draw(_TYPICAL_DRAWS)[0]
            yield joint.precise_at(typical.nan_to_num(0, 0, 0))

    def completed(self, points: Tensor) -> dict[str, Tensor]:
        """All the model's own latents for unconstrained ``points`` [chains, draws, D]."""
        draws = self.constrained(points.flatten(0, 1))
        with default_device(self.components.like.device):
            latents = self.form.completed(draws, self.own, self._args)
        return {name: values.unflatten(0, points.shape[:2]) for name, values in latents.items()}

    def constrained(self, points: Tensor) -> dict[str, Tensor]:
        """The latents at unconstrained ``points`` [..., D]."""
        free = self.components.unflatten(points.to(self.components.like))
        return {name: self.components.sites[name].constrain(value) for name, value in free.items()}

    def start(self, joint: LogJoint, effort: Effort) -> tuple[LogJoint, ChainStart]:
        """The joint, centred on the posterior, and a start that covers every mode.

        The search begins where the fit's draws lie, and the model's point parameters stay as they
        are. A posterior guide that is at the only mode keeps its own coordinates.
        """
        joint, count = joint.with_parameters_held(), self.components.mixture.num_components
        if self.is_ours:
            whitening, means = self.components.on_the_cpu()
            first = replace(whitening.affine, loc=whitening(means[:1])[0][0])
            modes = modes_round(joint, first, shared_seed())
            if len(modes.fits) > 1 or same_mode(joint, first, modes.fits) is not None:
                return joint, chain_start(joint, Solution(whitening, means, modes=modes))
            first = modes.fits[0].gaussian
        else:
            points = self.draw(_START_DRAWS)[0].nan_to_num(0, 0, 0)
            scale = points.std(0).nan_to_num(0)
            first = narrow(points.mean(0), scale.where(scale > 0, START_SCALE))
        solution = solve(
            joint.centred_on(first.loc), count, shared_seed(), effort=effort, first=first
        )
        if not self.is_ours:
            self.components.take(solution)
        typical = solution.whitening(
            solution.means[:1] + torch.randn(_TYPICAL_DRAWS, len(first.loc))
        )[0]
        joint = joint.centred_on(solution.whitening(solution.means[:1])[0][0]).precise_at(typical)
        return joint, chain_start(joint, solution)

    @torch.no_grad()
    def draw(self, count: int) -> tuple[Tensor, Tensor | None]:
        """Up to so many of the fit's draws, unconstrained [n, D], and their log q if it has one."""
        if self.is_ours:
            return self.components.simulate(count)
        with default_device(self.components.like.device):
            if (stored := self.fit.stored_samples()) is None:
                values, log_q = self._from_the_guide(count)
            else:
                total = min(map(len, stored.values()))
                rows = torch.arange(min(count, total)) * total // min(count, total)
                values, log_q = {name: draws[rows] for name, draws in stored.items()}, None
        if self.form.freed:
            shapes = self.form.shapes
            values = {k: v.reshape(len(v), *shapes.get(k, v.shape[1:])) for k, v in values.items()}
            values, log_q = self.form.of_draws(values, self.fit, self._args), None
        free, jacobians = {}, []
        for name, site in self.components.sites.items():
            value = _of_site(values, site).to(self.components.like)
            free[name] = site.unconstrain(value)
            if site.unused is not None:  # The guide has learned nothing there, and nothing uses it.
                unused = site.unused.view(*site.unused.shape, *[1] * site.free_event_dim)
                free[name], log_q = torch.randn_like(free[name]).where(unused, free[name]), None
            jacobian = torch.as_tensor(site.log_jacobian(free[name], value)).to(value)
            jacobians.append(jacobian.reshape(len(value) if jacobian.dim() else 1, -1).sum(1))
        points = flatten(free, len(value)).to("cpu", torch.float64)
        is_a_density = self.fit.components is None and values.keys() == free.keys()
        if log_q is None or not is_a_density or (points == points[0]).all(0).any():
            return points, None
        return points, (log_q + sum(jacobians)).to(points)

    def _from_the_guide(self, count: int) -> tuple[dict[str, Tensor], Tensor]:
        """Its latents [n, ...] and their log density, in the latents' own space."""
        fit, args, kwargs = self.fit, self._args, self._kwargs
        fit.set_up(shared_seed(), args, kwargs)
        together = _takes_particles(fit.guide)
        size, calls = (count, 1) if together else (1, min(count, _MOST_SINGLE_DRAWS))
        depth = max(site.batch_dim for site in self.components.sites.values())
        values, log_q = defaultdict[str, list[Tensor]](list), []
        with (
            undisturbed(fit.model, fit.guide),
            fit.record.params.in_store(),
            whole_plates(lengths_in((args, kwargs))),
            pyro.validation_enabled(False),
        ):
            for _ in range(calls):
                particles = (
                    pyro.plate("_draws", size, dim=-1 - depth) if together else nullcontext()
                )
                with poutine.trace() as traced, particles:
                    fit.guide(*args, **kwargs)
                drawn = {
                    k: n for k, n in sample_nodes(traced.trace).items() if not n["is_observed"]
                }
                terms = (n["fn"].log_prob(n["value"]).reshape(size, -1) for n in drawn.values())
                log_q.append(torch.cat(list(terms), 1).sum(1, dtype=torch.float64))
                for name, node in drawn.items():
                    if not node["infer"].get("is_auxiliary"):
                        values[name].append(node["value"].reshape(size, -1))
        return {name: torch.cat(parts) for name, parts in values.items()}, torch.cat(log_q)


def _takes_particles(guide: object) -> bool:
    """Whether it draws rightly inside one more plate, however its model is written."""
    if isinstance(guide, AutoGuideList):
        return all(map(_takes_particles, guide))
    return isinstance(guide, AutoGuide) and not isinstance(guide, AutoCallable)


def _of_site(values: dict[str, Tensor], site: Site) -> Tensor:
    """A site's draws [n, ...], in its own shape."""
    shape = site.shape if site.transform is None else site.transform.forward_shape(site.shape)
    if site.name not in values:
        raise ValueError(
            f"The guide has no draws of the latent {site.name!r}. Pass a guide of all the model's "
            "continuous latents, and the data with their observations."
        )
    draws = values[site.name]
    if draws[0].numel() != math.prod(shape):
        raise ValueError(
            f"The guide's {site.name!r} has {draws[0].numel():,} scalars, and on these data the "
            f"model's has {math.prod(shape):,}. Pass the data that the guide was fitted to."
        )
    return draws.reshape(len(draws), *shape)
