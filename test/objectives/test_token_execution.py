"""Packed rows, `token_gae`, the sampler correction and the fill, compiled and on any device."""

import torch

from builders.execution import build_packed_tokens as build
from builders.execution import step
from support import needs_new
from watching import no_synchronisation


@needs_new
def test_compiles_whole_with_the_same_numbers(device, pytestconfig):
    torch.compiler.reset()
    function, *rest = build(device.type)
    expected = step(function, *rest)
    assert expected[-1].any()
    compiled = torch.compile(function, fullgraph=True, backend=pytestconfig.getoption("backend"))
    torch.testing.assert_close(step(compiled, *rest), expected, rtol=1e-4, atol=1e-5)


def test_no_synchronisation_and_no_float64(device):
    built = build(device.type)
    with no_synchronisation(device):
        found = step(*built)
    assert all(x.isfinite().all() and x.dtype == torch.float32 for x in found)


@needs_new
def test_no_stray_cpu_tensor():
    assert all(x.is_meta for x in step(*build("meta")))
