"""Whether a guide's spread means anything, as far as can be told without the data."""

import torch

from .._family import Components, WhitenedComponents

_COLLAPSED = 0.075
"""A quarter of the default starting spread, in units of the prior's scale."""


def caveat_on_spread(components: Components, prior_scales: dict[str, float]) -> str | None:
    """``prior_scales`` has the latents of a hand-written model, and no lifted weights."""
    if isinstance(components, WhitenedComponents):
        if components.converged:
            return None
        state = "converged" if components.is_whitened else "been fitted"
        return (
            f"This posterior guide has not {state}, "
            "so its spread cannot be trusted. Call fit(model, guide, data), and then diagnose."
        )
    mixture, means = components.mixture, components.learned()
    own = [name for name in components.patch if name in prior_scales]
    plain = (
        not components.noisy_sites("real")
        and components.resampled is None
        and not components.pin_zero
    )
    if not (own and plain and mixture.num_components > 1):
        return None
    spreads = (
        mixture.moments(means[k].detach())[1].sqrt().flatten() / prior_scales[k] for k in own
    )
    if torch.cat(list(spreads)).median() > _COLLAPSED:
        return None
    return (
        "The guide's components have collapsed onto one point, so this spread is not the "
        "posterior's. For a real posterior, fit EnsemblePatchGuide.posterior(model)."
    )
