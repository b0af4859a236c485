"""The pieces that the example scripts have in common."""
