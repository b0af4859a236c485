"""Masking for TorchRL: what sits at a masked position changes no output, metric or gradient."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _moved, data, distributions, estimators, functional, modules, objectives  # noqa: F401
from .data import *  # noqa: F403
from .distributions import *  # noqa: F403
from .estimators import *  # noqa: F403
from .functional import *  # noqa: F403
from .modules import *  # noqa: F403
from .objectives import *  # noqa: F403

__version__ = "0.5.0"

# These wait for their first use: for them TorchRL imports vLLM, or its loggers.
_ON_FIRST_USE = {
    "DAPO": ".objectives.llm._grpo",
    "GRPOLoss": ".objectives.llm._grpo",
    "SFTLoss": ".objectives.llm._sft",
    "PPOTrainer": ".objectives._trainer",
}

if TYPE_CHECKING:
    from .objectives._trainer import PPOTrainer
    from .objectives.llm._grpo import DAPO, GRPOLoss
    from .objectives.llm._sft import SFTLoss
else:

    def __getattr__(name: str) -> type:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"torchrl_safe has no attribute {name!r}")
        return getattr(import_module(_ON_FIRST_USE[name], __name__), name)


__all__ = ["DAPO", "GRPOLoss", "PPOTrainer", "SFTLoss"]
__all__ += data.__all__
__all__ += distributions.__all__
__all__ += estimators.__all__
__all__ += functional.__all__
__all__ += modules.__all__
__all__ += objectives.__all__
