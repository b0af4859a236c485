"""Masking for TorchRL: what sits at a masked position changes no output, metric or gradient."""

from typing import TYPE_CHECKING

from . import _format1, data, distributions, functional, modules, objectives  # noqa: F401
from .data import *  # noqa: F403
from .distributions import *  # noqa: F403
from .functional import *  # noqa: F403
from .modules import *  # noqa: F403
from .objectives import *  # noqa: F403

if TYPE_CHECKING:
    from .objectives.llm import DAPO, GRPOLoss, SFTLoss
else:
    from .objectives.llm import __getattr__  # noqa: F401 - imports those on first use

__version__ = "0.4.0"

__all__ = ["DAPO", "GRPOLoss", "SFTLoss"]
__all__ += data.__all__
__all__ += distributions.__all__
__all__ += functional.__all__
__all__ += modules.__all__
__all__ += objectives.__all__
