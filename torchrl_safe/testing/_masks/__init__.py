"""`check_masks`: a loss's `readers`, the `batch` in its `parts`, their symptoms, and a `report`."""

from .check import check_masks
from .report import MaskReport

__all__ = ["MaskReport", "check_masks"]
