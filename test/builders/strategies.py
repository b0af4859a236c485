"""Hypothesis strategies for awkward tensors."""

import torch
from hypothesis import strategies as st

from support import FLOATS, NAN

MASK_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float32]


@st.composite
def masked_data(draw, last=(0, 1, 2, 7), may_be_huge=False):
    """Data with NaN under its mask, the mask, and the weight that each position has."""
    torch.manual_seed(draw(st.integers(0, 2**20)))
    size = draw(st.sampled_from(last))
    leading = draw(st.lists(st.integers(0, 3), max_size=2 if size < 10_000 else 1))
    shape, dtype = (*leading, size), draw(st.sampled_from(FLOATS))
    scale = draw(st.sampled_from([1, 30, torch.finfo(dtype).max])) if may_be_huge else 3
    x = ((torch.rand(shape, dtype=torch.float64) * 2 - 1) * scale).to(dtype)

    sizes = [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, len(leading))) :]]
    levels = torch.randint(1, 5, sizes) * (
        torch.rand(sizes) < draw(st.sampled_from([0, 0.5, 0.5, 1]))
    )
    mask = levels.to(draw(st.sampled_from(MASK_DTYPES)))
    mask = mask / 4 if mask.is_floating_point() else mask
    weight = (mask if mask.is_floating_point() else mask != 0).double().expand(shape)

    x = x.masked_fill(weight == 0, NAN)
    if draw(st.booleans()):
        x, mask = (torch.stack([t, t], -1)[..., 0] for t in (x, mask))  # not contiguous
    return x, mask, weight
