"""Losses for language models, token by token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._token_ppo import TokenPPOLoss

# These wait for their first use: `torchrl.objectives.llm` imports vLLM wherever that is installed.
_DROP_INS = {"DAPO": "._grpo", "GRPOLoss": "._grpo", "SFTLoss": "._sft"}

if TYPE_CHECKING:
    from ._grpo import DAPO, GRPOLoss
    from ._sft import SFTLoss
else:

    def __getattr__(name: str) -> Any:
        if name not in _DROP_INS:
            raise AttributeError(f"torchrl_safe has no attribute {name!r}")
        return getattr(import_module(_DROP_INS[name], __name__), name)


__all__ = ["DAPO", "GRPOLoss", "SFTLoss", "TokenPPOLoss"]
