"""An audit of any function or loss module: does what sits under its mask reach anything?"""

from ._audit import Leak, assert_no_leak, find_leaks

__all__ = ["Leak", "assert_no_leak", "find_leaks"]

Leak.__module__ = __name__  # the name that it pickles under
