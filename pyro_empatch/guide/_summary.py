"""The text that ``guide.summary()`` returns."""

import math
from collections.abc import Mapping, Sequence

from .._family.mixture import Mixture
from ._sites import Site


def summarise(
    sites: Sequence[Site],
    learned: Mapping[str, int],
    mixture: Mixture,
    coupling: str,
    num_slots: int,
    *,
    per_example: bool,
    num_weights: int,
    prior_scale: float | None,
) -> str:
    """``learned`` gives each patched site's number of learned components."""
    patched = [site for site in sites if site.name in learned]
    sizes = [math.prod(site.shape) for site in patched]
    extra = sum(size * (learned[site.name] - 1) for site, size in zip(patched, sizes, strict=True))
    count = mixture.num_components
    if prior_scale is None:
        penalty = "set by the model's own priors"
    else:
        values = [f"{p / (2 * prior_scale**2):.6g}" for p in mixture.weights.tolist()]
        penalty = values[0] if len(set(values)) == 1 else f"[{', '.join(values)}] by component"
    used = int((mixture.weights > 0).sum())
    networks = f"{used}^{num_slots}"
    if num_slots * math.log10(used) < 15:
        networks += f" = {used**num_slots:,}"
    width = max(len(site.name) for site in patched)
    return "\n".join(
        [
            f"EnsemblePatchGuide: K = {count}, σ = {mixture.sigma:g}, coupling = {coupling!r}, "
            f"drawn per {'example' if per_example else 'step'}",
            f"Patch: {len(patched)} sites, {sum(sizes):,} of {num_weights:,} weights",
            *(f"  {site.name:<{width}}  {site.shape}" for site in patched),
            f"Parameter overhead: {extra:,} ({extra / num_weights:.2%})",
            f"λ: {penalty}",
            f"Distinct networks: {networks}",
        ]
    )
