"""Two checks: are the masks of a batch right, and does what sits under them reach anything?"""

from ._audit import Leak, assert_no_leak, find_leaks
from ._masks.check import check_masks
from ._masks.report import MaskReport

__all__ = ["Leak", "MaskReport", "assert_no_leak", "check_masks", "find_leaks"]

Leak.__module__ = MaskReport.__module__ = __name__  # the name that they pickle under
