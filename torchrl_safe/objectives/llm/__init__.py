"""Losses for language models, token by token."""

from ._token_ppo import TokenPPOLoss

__all__ = ["TokenPPOLoss"]
