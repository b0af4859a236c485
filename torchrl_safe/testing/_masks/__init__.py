"""`check_masks`: a loss's `readers`, the `batch` under its masks, `symptoms`, and the `report`."""

from .check import check_masks
from .report import MaskReport

__all__ = ["MaskReport", "check_masks"]
