"""What a GPU would be asked to do, counted on the meta device: launches, products and memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchrl_safe as safe


class Launches(TorchDispatchMode):
    """Counts the operations that need a kernel."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def meta():
    with torch.device("meta"):
        yield


@pytest.mark.parametrize("method", ["grpo", "dr_grpo", "rloo"])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("size", [512, 10**6])
def test_group_advantages(method, mask_dtype, size):
    rewards, groups, mask = (torch.empty(size, dtype=x) for x in (None, torch.long, mask_dtype))
    with Launches() as launches:
        safe.group_advantages(rewards, groups, mask, method=method)
    assert 0 < launches.count <= 80
