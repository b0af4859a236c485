"""The private modules that pickles of format 1 name, and that have moved since.

They also name `objectives._ppo`, `_sac` and `_token_ppo`, and `distributions._categorical` and
`_one_hot`, which are still where they were.
"""

import sys

from .objectives import value
from .objectives._shared import mask_options

sys.modules["torchrl_safe.objectives._estimators"] = value
sys.modules["torchrl_safe.objectives._module"] = mask_options
