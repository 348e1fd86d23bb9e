"""A user's network: which of its weights are sites, and how to run it with other values."""

from .evaluation import Evaluation, reaches_into
from .factors import Gains, list_factors, split_factor
from .input_gain import InputGain
from .inputs import call_arguments, common_rows, network_inputs
from .language import by_name, language_pair, predicts_tokens
from .layers import batch_norms, gain_offset, has_own_sites, is_trained, remeasure
from .modes import module_mode
from .network import Network, Runner
from .output_layer import Output, final_activation, find_output_layers
from .selection import Selector, Sites, Weight, as_selectors, list_weights, select_sites
from .side_by_side import SideBySide, Varying
