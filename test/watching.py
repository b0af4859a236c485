"""Dispatch modes that watch what a GPU would be asked to do."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """Fails on an operation that reads values back, or whose shape depends on them."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_indexing = func is torch.ops.aten.index.Tensor
        if not is_indexing or any(i is not None and i.dtype == torch.bool for i in args[1]):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
                func.tags
            ), func
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_synchronisation(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Watch():
            yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


class Launches(TorchDispatchMode):
    """Counts the operations that need a kernel, and the bytes that they read and write."""

    def __init__(self):
        super().__init__()
        self.count = self.bytes = self.uploads = 0
        self.results, self.factors = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.is_view or "empty" in name:
            return out
        self.count += 1
        self.uploads += name == "_to_copy" and args[0].is_cpu and not out.is_cpu
        self.results += [x.numel() for x in tree_leaves(out) if torch.is_tensor(x)]
        if "mm" in name:
            self.factors.add(args[1].dtype)
        elif name not in ("gather", "scatter_add_"):  # these touch one entry of a row
            self.bytes += sum(x.nbytes for x in tree_leaves((args, out)) if torch.is_tensor(x))
        return out
