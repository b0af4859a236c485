"""Masking a batch, running a loss on it, and comparing what comes out with stock TorchRL's."""

import copy
import importlib
import math
import multiprocessing
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torchrl
from tensordict import TensorDict
from torchrl import modules, objectives

import torchrl_safe as safe

NAN, INF = math.nan, math.inf
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
MASK = ("collector", "mask")
FEATURES, ACTIONS = 5, 4
VERSION = int(torchrl.__version__.split(".")[1])
IS_OLD = VERSION < 15
# This TorchRL's REINFORCE scores an action that it draws anew, and is no reference.
DRAWS_ANEW = VERSION < 14 or torchrl.__version__.startswith("0.14.0")


def since(version):
    return pytest.mark.skipif(version > VERSION, reason=f"it came with TorchRL 0.{version}")


needs_new = since(15)

_HOMES = (modules, objectives, objectives.value, objectives.multiagent)
stock = SimpleNamespace(**{name: x for home in _HOMES for name, x in vars(home).items()})


def close(actual, expected, tol=1e-6):
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(actual.detach().double(), expected.detach(), rtol=tol, atol=tol)


def padded(data, keep):
    return data.copy().set(MASK, torch.as_tensor(keep, dtype=torch.bool))


def twins(build):
    """`build(library)` for ours and for stock TorchRL, with the same weights."""
    built = []
    for library in (safe, stock):
        torch.manual_seed(1)
        built.append(build(library))
    return built


def results(loss, data, parameters=None):
    """Every output, every gradient and every buffer after one step."""
    torch.manual_seed(2)
    out = dict(loss(data.copy()).items(True, True))
    total = sum(x.sum() for name, x in out.items() if str(name).startswith("loss"))
    parameters = parameters or {name: p for name, p in loss.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(total, list(parameters.values()), materialize_grads=True)
    named = {f"grad {name}": grad for name, grad in zip(parameters, grads, strict=True)}
    return out | named | {f"buffer {name}": x.clone() for name, x in loss.named_buffers()}


def results_when_swapped(loss, data):
    """Outputs and gradients at parameters that are not the loss's own, as in meta-learning."""
    names = [name for name, _ in loss.named_children() if name.endswith("_params")]
    params = TensorDict.from_module(loss).select(*names)
    params = params.apply(lambda x: (x.detach() + 0.1).requires_grad_())
    with params.to_module(loss):
        return results(loss, data, dict(params.items(True, True)))


def assert_ignores_poison(loss, data, keep, results=results):
    """Every entry at once, for a sweep over options that would take the audit a minute."""

    def spoiled(value):
        def spoil(x):
            poison = value if x.is_floating_point() else True if x.dtype == torch.bool else 10**6
            return x.masked_fill(~keep.view(keep.shape + (1,) * (x.ndim - keep.ndim)), poison)

        return padded(data.apply(spoil), keep)

    expected = results(copy.deepcopy(loss), padded(data, keep))
    for value in (NAN, INF, -INF, 1e30, -1e30, 1.5):
        assert_same(results(copy.deepcopy(loss), spoiled(value)), expected, tol=0)


def assert_no_nan_in_backward(loss, data, keep):
    """Even a NaN that is masked further on would stop a user who debugs with anomaly detection."""
    for key, x in list(data.items(True, True)):
        if x.is_floating_point():
            where = ~keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim))
            data = data.copy().set(key, x.masked_fill(where, NAN))
    with torch.autograd.set_detect_anomaly(True):
        sum(x.sum() for name, x in loss(data).items() if name.startswith("loss")).backward()


def assert_same(ours, theirs, skip=(), tol=1e-9):
    assert ours.keys() == theirs.keys()
    kept = [{k: v.detach() for k, v in side.items() if k not in skip} for side in (ours, theirs)]
    torch.testing.assert_close(*kept, rtol=tol, atol=tol, check_dtype=False)


def on_two_ranks(module, folder):
    """What `run_rank(rank)` of that test module returns in each of two gloo processes."""
    multiprocessing.set_forkserver_preload(["torchrl_safe"])  # one import serves every rank
    torch.multiprocessing.start_processes(_as_rank, (module, folder), 2, start_method="forkserver")
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def _as_rank(rank, module, folder):
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", **options)
    torch.save(importlib.import_module(module).run_rank(rank), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def spoiled(data, keep):
    def spoil(x):
        where = ~keep.view(keep.shape + (1,) * (x.ndim - keep.ndim))
        return x.masked_fill(where, NAN if x.is_floating_point() else True)

    return padded(data.apply(spoil), keep)


def cut(data, keep):
    """The rows that count, truncated where the next one does not."""
    ends, done = keep & ~torch.cat([keep[..., 1:], keep[..., :1] & False], -1), data["next", "done"]
    ends = ends.view(ends.shape + (1,) * (done.ndim - ends.ndim))
    return data.copy().set(("next", "done"), done | ends)[keep]


def at(keep, found):
    """The entries that have a value for each row, at those that count; the others must hold 0."""
    for key, x in found.items():
        for dim in () if key.startswith(("grad", "buffer")) else (0, 1):
            if x.shape[dim : dim + keep.ndim] == keep.shape:
                rows = (slice(None),) * dim
                assert not x[(*rows, ~keep)].any(), key
                found[key] = x[(*rows, keep)]
    return found


def trained(found):
    return {key: x for key, x in found.items() if key.startswith(("loss", "grad"))}


class SameNoise(torch.overrides.TorchFunctionMode):
    """Draws that do not depend on the batch's size."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        names = ("normal_", "normal", "uniform_", "randn", "randn_like", "rand")
        return out.fill_(0.2) if getattr(func, "__name__", "") in names else out
