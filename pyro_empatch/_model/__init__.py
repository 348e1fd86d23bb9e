"""Lifted and hand-written Pyro models: calling them, reading their traces, and Pyro's store."""

from .calling import (
    Model,
    accepts,
    columns_of,
    is_labelled,
    lifted_in,
    model_argument,
    placement_of,
    signature_of,
    split_batch,
    with_missing_arguments,
    with_targets,
    without_targets,
)
from .heads import Loss, Outputs
from .kinds import (
    Categorical,
    Described,
    Heteroscedastic,
    LabelOptions,
    Regression,
    make_likelihood,
)
from .lifted import (
    DRAW_KEY,
    POINT_PRIOR,
    ROWS_KEY,
    WEIGHT_KEY,
    LiftedModel,
    bind,
    declare_model,
    is_customised,
    network_of,
    prior_of,
    read_pair,
    runs_directly,
    trainable,
)
from .likelihood import OBSERVED, Likelihood, Part, warn_about_probabilities
from .masks import FillMasked
from .moments import Moments, moments_of
from .own_params import OwnParams, params_of
from .prior import Centre, Prior, Priors, make_prior
from .scored import Scored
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
