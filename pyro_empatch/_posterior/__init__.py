"""Fit a posterior guide: the coordinates that whiten a model's posterior, and means in them."""

from .gaussian import nearest_gaussian
from .importance import Importance, importance
from .models import log_joint
from .solve import solve, start_narrow
