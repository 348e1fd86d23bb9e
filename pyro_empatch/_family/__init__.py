"""The variational family, in plain torch: q(θ) = Σ_k p_k N(M_k, σ²), and its couplings."""

from .components import Components, Density, Resampled, escape, unescape
from .coupling import Coupling, stratified
from .draw import Draw, RowDraws
from .mixture import Mixture, Weights, select
from .resampling import row_weights
from .site import Marginal, Role, Site, innermost
from .stamp import Stamp
