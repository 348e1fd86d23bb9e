"""The text that ``guide.summary()`` returns."""

import math

from .._family import Components
from .._model import LiftedModel, Model, bind


def summarise(components: Components, model: Model) -> str:
    mixture, num_slots, learned = components.mixture, components.num_slots, components.learned()
    lifted = model if isinstance(model, LiftedModel) else None
    num_weights = sum(math.prod(site.shape) for site in components.sites.values())
    num_weights += sum(p.numel() for p in bind(lifted).points.values()) if lifted else 0
    patched = [components.sites[name] for name in components.patch]
    sizes = [math.prod(site.shape) for site in patched]
    extra = sum(learned[site.name][1:].numel() for site in patched)
    count = mixture.num_components
    if lifted is None:
        penalty = "set by the model's own priors"
    else:
        values = [f"{p / (2 * lifted.prior_scale**2):.6g}" for p in mixture.weights.tolist()]
        penalty = values[0] if len(set(values)) == 1 else f"[{', '.join(values)}] by component"
    used = int((mixture.weights > 0).sum())
    networks = f"{used}^{num_slots}"
    if num_slots * math.log10(used) < 15:
        networks += f" = {used**num_slots:,}"
    width = max(len(site.name) for site in patched)
    return "\n".join(
        [
            f"EnsemblePatchGuide: K = {count}, σ = {mixture.sigma:g}, "
            f"coupling = {components.coupling!r}, "
            f"drawn per {'example' if components.per_example else 'step'}",
            f"Patch: {len(patched)} sites, {sum(sizes):,} of {num_weights:,} weights",
            *(f"  {site.name:<{width}}  {site.shape}" for site in patched),
            f"Parameter overhead: {extra:,} ({extra / num_weights:.2%})",
            f"λ: {penalty}",
            f"Distinct networks: {networks}",
        ]
    )
