"""Lifted and hand-written Pyro models: calling them, reading their traces, and Pyro's store."""

from .calling import (
    Model,
    accepts,
    lifted_in,
    model_argument,
    placement_of,
    signature_of,
    with_missing_arguments,
    with_targets,
    without_targets,
)
from .lifted import (
    DRAW_KEY,
    OBSERVED,
    POINT_PRIOR,
    ROWS_KEY,
    WEIGHT_KEY,
    LiftedModel,
    bind,
    declare_model,
    is_customised,
    network_of,
    prior_of,
    runs_directly,
    trainable,
)
from .likelihoods import Likelihood, LikelihoodName, make_likelihood
from .prior import Centre, Prior, Priors, make_prior
from .store import claim_entries, declare, loaded_entries, undisturbed, unique_name
from .traces import (
    data_nodes,
    is_data,
    is_enumerated,
    parameters_of,
    plate_depth,
    row_distribution,
    sample_nodes,
)
