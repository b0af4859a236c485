"""The private modules that stored pickles name, and that have moved since.

They also name `objectives._ppo` and `_sac`, `distributions._categorical` and `_one_hot`,
`functional._distributed`, `modules._recurrent` and `testing._masks.report`, which must stay.
"""

import sys
from types import ModuleType

from . import estimators
from .functional._distributed import SharedGroup
from .objectives import llm

_options = ModuleType("torchrl_safe.objectives._module")
_options._Shared = SharedGroup  # type: ignore[attr-defined]

sys.modules["torchrl_safe.objectives._estimators"] = estimators
sys.modules["torchrl_safe.objectives._module"] = _options
sys.modules["torchrl_safe.objectives._shared.mask_options"] = _options
sys.modules["torchrl_safe.objectives._token_ppo"] = llm
