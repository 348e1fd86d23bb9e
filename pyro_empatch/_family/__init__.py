"""The variational family, in plain torch: q(θ) = Σ_k p_k N(M_k, σ²), and its couplings."""

from .components import Adaptive, Components, Density, Noise, Resampled, escape, unescape
from .coupling import Coupling, stratified
from .draw import Draw, RowDraws
from .mixture import Mixture, Weights, log_mixture, select
from .resampling import row_weights
from .site import Marginal, Role, Simulated, Site, factor_site, innermost, support_of
from .stamp import Stamp
from .whitened import WhitenedComponents
from .whitening import PREFIX, Affine, Pooling, Whitening, balanced_normals, flatten, unflatten
