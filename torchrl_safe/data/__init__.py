"""Tensordicts: lining a mask up with their entries."""
