"""A model with whatever gives its draws. Callers ask a ``Fit``, and never ask which kind it is."""

from .draws import Draws, batches_for, require_targets, score_each, whole_data
from .fit import Fit, Plan, Settings, Source
from .held_out import HeldOut, Score
from .kinds import resolve
from .provenance import Provenance, provenance_of, remember
from .running import Sample
from .sharing import mark_fitted
