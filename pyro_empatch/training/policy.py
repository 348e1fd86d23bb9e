"""How each kind of fit is trained by default. The rest of training asks here."""

from ..guide.components import Adaptive
from ..network.layers import has_own_sites
from ..prediction.fit import Fit
from .rates import Schedule


def is_network_mixture(fit: Fit) -> bool:
    """Whether this is a lifted network under our mixture, and more than a point estimate."""
    return fit.lifted is not None and fit.components is not None and fit.components.varies


def is_sampled_network(fit: Fit) -> bool:
    """Whether this is our mixture over two or more sampled layers of a hand-written network."""
    components = fit.components
    if fit.lifted is not None or components is None or not components.varies:
        return False
    sites = (components.sites[name] for name in components.patch if name in components.sites)
    layers = {site.layer for site in sites if site.name.endswith(".weight") and len(site.shape) > 1}
    return len(layers) > 1


def learns_its_scale(fit: Fit) -> bool:
    """Whether this is one of our guides, but not the mixture with a fixed σ."""
    return fit.components is not None and not fit.components.has_fixed_scale


def is_reducible(fit: Fit) -> bool:
    """Whether the ELBO is loss + λΣ‖M_k‖²: a fixed scale, over all sites of a lifted network."""
    model, components = fit.lifted, fit.components
    if model is None or components is None or not components.has_fixed_scale:
        return False
    sites = (name for name, site in components.sites.items() if site.role != "factor")
    return tuple(sites) == model.site_names and not has_own_sites(model.net)


def averages_weights(fit: Fit) -> bool:
    """Whether a constant rate with weight averaging serves it better than a cosine schedule.

    Free components that take turns learn in one step of K, and need the cosine's time to settle.
    """
    if fit.components is None or not is_network_mixture(fit):
        return False
    return bool(fit.components.per_example or fit.components.gains())


def usual_schedule(fit: Fit) -> Schedule:
    return "fall" if averages_weights(fit) else "cosine"


def adaptive(fit: Fit) -> Adaptive:
    """What ``set_spread`` scales."""
    return Adaptive() if fit.components is None else fit.components.adaptive


def set_spread(fit: Fit, spread: float) -> None:
    """Scale the noise and the offsets of the gains, where there are any."""
    if fit.components is not None:
        fit.components.set_spread(spread)
