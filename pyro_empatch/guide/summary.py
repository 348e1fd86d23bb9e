"""The text that ``guide.summary()`` returns."""

import html
import math

from .._program.arguments import Model
from ..network.lifted import LiftedModel
from .components import Components


def summarise_guide(components: Components, model: Model) -> str:
    if (headline := components.headline()) is not None:
        shapes = {name: site.shape for name, site in components.sites.items()}
        return "\n".join([headline, *_site_lines(shapes)])
    mixture, num_slots, learned = components.mixture, components.num_slots, components.learned()
    lifted = model if isinstance(model, LiftedModel) else None
    num_weights = sum(math.prod(s.shape) for s in components.sites.values() if s.role != "factor")
    num_weights += sum(p.numel() for p in lifted.bind().points.values()) if lifted else 0
    patched = [components.sites[name] for name in components.patch]
    num_shared = len(components.shared)
    shared = [f"Shared by the components: {num_shared} sites"] if num_shared else []
    sizes = [math.prod(site.shape) for site in patched]
    replaced = sum(math.prod(site.shape) for site in patched if site.role != "factor")
    extra = sum(learned[site.name].numel() for site in patched) - replaced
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
    return "\n".join(
        [
            f"EnsemblePatchGuide: K = {count}, σ = {max(components.site_sigmas().values()):.3g}, "
            f"coupling = {components.coupling!r}, "
            f"drawn per {'example' if components.per_example else 'step'}",
            f"Patch: {len(patched)} sites, {sum(sizes):,} scalars, for {num_weights:,} weights",
            *_site_lines({site.name: site.shape for site in patched}),
            *shared,
            f"Parameter overhead: {extra:,} ({extra / num_weights:.2%})",
            f"λ: {penalty}",
            f"Distinct networks: {networks}",
        ]
    )


def _site_lines(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    return [f"  {name:<{max(map(len, shapes))}}  {shape}" for name, shape in shapes.items()]


def as_table(components: Components, model: Model) -> str:
    """The same for a notebook, with the sites as a table."""
    import pandas

    facts = [
        line for line in summarise_guide(components, model).splitlines() if not line.startswith(" ")
    ]
    shapes = {name: components.sites[name].shape for name in components.patch}
    rows = [(name, str(shape), math.prod(shape)) for name, shape in shapes.items()]
    frame = pandas.DataFrame(rows, columns=["site", "shape", "scalars"])
    return f"<p>{'<br>'.join(map(html.escape, facts))}</p>{frame.to_html(index=False, max_rows=40)}"
