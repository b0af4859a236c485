"""The private modules that pickles of format 1 name, and that have moved since.

They also name `objectives._ppo` and `_sac`, and `distributions._categorical` and `_one_hot`,
which are still where they were.
"""

import sys

from .objectives import llm, value
from .objectives._shared import mask_options

sys.modules["torchrl_safe.objectives._estimators"] = value
sys.modules["torchrl_safe.objectives._module"] = mask_options
sys.modules["torchrl_safe.objectives._token_ppo"] = llm
