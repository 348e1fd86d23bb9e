"""A retrofit's guide: the Gaussian over the weights that the model's approximation holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from .._core.foreign import is_traced, parameter_table
from .._core.tensors import Placement, json_tensor
from .._program.record import record_of
from .._program.site import Site
from ..guide.components import Components, Noise
from ..guide.draw import Draw
from ..guide.guide import EnsemblePatchGuide
from ..guide.marginals import Marginal
from ..guide.mixture import Mixture
from ..guide.setting_up import set_up_guide
from ..network.fingerprint import fitted_tensors
from ..network.lifted import LiftedModel, posthoc_of
from ..network.ownership import Ownership
from .approximation import LOGIT_DRAWS, LinearisedLaplace
from .layers import Blocks
from .posthoc import RETROFIT, PostHocLaplace


@dataclass(eq=False)
class LaplaceComponents(Components):
    """The family with one component and σ = 1, in the coordinates of the approximation.

    That is the ``model``'s, or while another guide trains it, that of the copy in ``ownership``.
    """

    kind: ClassVar[str] = RETROFIT
    has_fixed_scale: ClassVar[bool] = False
    predicted_draws: ClassVar[int] = LOGIT_DRAWS

    model: LiftedModel = field(kw_only=True)
    ownership: Ownership = field(kw_only=True)

    @property
    def _owner(self) -> LiftedModel:
        return cast(LiftedModel, self.ownership.kept or self.model)

    def check_model(self, model: nn.Module | None) -> None:
        posthoc = model.posthoc if isinstance(model, LiftedModel) else None
        if not isinstance(model, LiftedModel) or posthoc is None or not posthoc.is_posterior:
            raise ValueError("A guide from retrofit needs the model that came with it.")
        if changed := posthoc.fingerprint.changed(fitted_tensors(model.bind(), self.learned())):
            raise ValueError(
                f"The network or its guide has changed since retrofit, as at {min(changed)!r}, so "
                "the Laplace approximation is another network's. Call retrofit again."
            )

    def extra_state(self) -> dict[str, Tensor]:
        return {"kind": json_tensor(self.kind)}

    def check_trainable(self) -> None:
        raise TypeError(
            "A guide from retrofit is fitted already. To train the network further, lift it and "
            "fit a new guide; or train it yourself, and call retrofit again."
        )

    def _laplace(self) -> LinearisedLaplace:
        if not is_traced():
            self.check_model(self._owner)
        posthoc = cast(PostHocLaplace, posthoc_of(self._owner))
        (laplace,) = posthoc.to(Placement(self.like.device, self.like.dtype)).heads.values()
        return laplace

    def headline(self) -> str:
        posthoc = self._owner.posthoc
        summary = posthoc.summary if isinstance(posthoc, PostHocLaplace) else "a retrofit"
        return f"EnsemblePatchGuide: {summary}"

    def draw(
        self,
        index: Tensor,
        *,
        noise: Noise = "all",
        given: Mapping[str, Tensor] | None = None,
        stacked: bool = False,
    ) -> Draw:
        draw = super().draw(index, noise=noise, given=given, stacked=stacked)
        if not draw.noise:
            return draw
        laplace, count = self._laplace(), index.shape[:-1].numel()
        blocks = laplace.linearisation.blocks
        shapes = self._shapes(blocks)
        normals = [
            torch.cat([draw.noise[name].reshape(count, shape[0], -1) for name in block], 2)
            for block, shape in zip(blocks, shapes, strict=True)
        ]
        moves = self._by_site(blocks, laplace.sample(normals))
        values = {k: centre + moves[k].reshape(centre.shape) for k, centre in draw.centres.items()}
        size = sum(shape.numel() for shape in shapes)
        log_det = laplace.covariance.log_det(shapes) + size * math.log(laplace.scale)
        return replace(draw, values=values, log_det=log_det)

    def marginals(self) -> Mapping[str, Marginal]:
        laplace = self._laplace()
        blocks = laplace.linearisation.blocks
        deviations = self._by_site(blocks, laplace.covariance.deviations(self._shapes(blocks)))
        marginals = {}
        for name, means in self.means().items():
            deviation = laplace.scale * deviations[name].reshape(means.shape[1:])
            transform = torch.distributions.AffineTransform(means[0], deviation)
            site = Site(name, tuple(deviation.shape), transform=transform)
            marginals[name] = _Gaussian(Mixture(1, None, 1.0), torch.zeros_like(means), site, None)
        return marginals

    def _widths(self, block: Sequence[str]) -> list[int]:
        return [math.prod(self.sites[name].shape[1:]) for name in block]

    def _shapes(self, blocks: Blocks) -> list[torch.Size]:
        return [torch.Size([self.sites[b[0]].shape[0], sum(self._widths(b))]) for b in blocks]

    def _by_site(self, blocks: Blocks, matrices: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: part
            for block, matrix in zip(blocks, matrices, strict=True)
            for name, part in zip(block, matrix.split(self._widths(block), -1), strict=True)
        }


class _Gaussian(Marginal):
    """A standard normal under the site's affine transform."""

    def moments(self) -> tuple[Tensor, Tensor]:
        affine = vars(self.site.transform)
        return affine["loc"].clone(), affine["scale"].square()


def draw_from_laplace(guide: EnsemblePatchGuide) -> None:
    """Make ``guide`` the Gaussian of its model's approximation, round the network's own weights."""
    model, state = guide.model, guide.state
    state.become(guide, False, 1)
    state.is_automatic = False
    state.components = LaplaceComponents(
        parameter_table(guide),
        Mixture(1, None, 1.0),
        coupling="joint",
        density="mixture",
        pin_zero=False,
        per_example=False,
        model=model,
        ownership=record_of(guide).ownership,
    )
    runner = model.bind()
    means = {name: runner.weight(name).value[None] for name in model.site_names}
    state.components.adopt(runner.placement.precise(means), list(means))
    set_up_guide(guide, (None,), {})
