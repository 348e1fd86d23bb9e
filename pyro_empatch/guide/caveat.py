"""Say when a guide's spread is not a posterior's."""

import torch

from .._family.components import Components
from .._family.whitened import WhitenedComponents

_COLLAPSED = 0.075
"""A quarter of the default starting spread, in units of the prior's scale."""


def caveat_on_spread(components: Components, prior_scales: dict[str, float]) -> str | None:
    """Why the spread is not to be read as a posterior's, or None.

    ``prior_scales`` has the latents of a hand-written model, and no lifted weights.
    """
    if isinstance(components, WhitenedComponents):
        if components.converged:
            return None
        state = "converged" if components.is_whitened else "been fitted"
        return (
            f"This posterior guide has not {state}, "
            "so its spread cannot be trusted. Train on, or call fit(model, guide, data)."
        )
    mixture, means = components.mixture, components.learned()
    latents = [name for name in components.patch if name in prior_scales]
    plain = (
        not components.noisy_sites("real")
        and components.resampled is None
        and not components.pin_zero
    )
    if not (latents and plain and mixture.num_components > 1):
        return None
    spreads = (
        mixture.moments(means[k].detach())[1].sqrt().flatten() / prior_scales[k] for k in latents
    )
    if torch.cat(list(spreads)).median() > _COLLAPSED:
        return None
    return (
        "The guide's components have collapsed onto one point, so this spread is not the "
        "posterior's. For a real posterior, fit EnsemblePatchGuide.posterior(model)."
    )
