"""Reading a batch, and preparing it for a call.

`_reading.py` has the rules: what counts, where a return ends and what bootstraps. `_inputs.py`
makes what a network gets, and `_calls.py` runs a term under the mask. CONTRIBUTING.md follows one
call through them.
"""
