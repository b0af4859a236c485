"""What a GPU would be asked to do, counted on the meta device: launches, products and memory."""

from functools import partial

import pytest
import torch

import torchrl_safe as safe
from watching import Launches

VOCABULARY = 151_936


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


def scoring(function, *shapes):
    leaves = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    tokens, mask = (torch.empty(shapes[0][0], dtype=x) for x in (torch.long, torch.bool))
    with Launches() as launches:
        torch.autograd.grad(function(*leaves, tokens, mask).sum(), leaves)
    return launches


@pytest.mark.parametrize(("tokens", "limit"), [(512, 100), (8192, 450)])
def test_token_log_probs(tokens, limit):
    launches = scoring(safe.token_log_probs, (tokens, VOCABULARY))
    assert launches.count <= limit
    # A float32 `log_softmax` and `gather` move 44 bytes for each logit.
    assert launches.bytes <= 45 * tokens * VOCABULARY
    assert max(launches.results) <= 2**26


@pytest.mark.skipif(torch.__version__ < "2.8", reason="`torch.mm` has no `out_dtype`")
@pytest.mark.parametrize(
    ("tokens", "features", "limit"), [(2048, 896, 250), (8192, 4096, 700), (24_576, 64, 2000)]
)
def test_the_head(tokens, features, limit):
    shapes = (tokens, features), (VOCABULARY, features)
    launches = scoring(safe.token_log_probs_from_hidden, *shapes)
    assert launches.count <= limit
    assert launches.factors == {torch.bfloat16}
    assert launches.bytes <= 54 * tokens * VOCABULARY
    assert max(launches.results) <= 2**26


@pytest.mark.skipif(torch.__version__ < "2.8", reason="`torch.mm` has no `out_dtype`")
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_the_divergence(beta):
    def divergence(hidden, weight, _, mask):
        return safe.token_divergence_from_hidden(hidden, weight, hidden, weight, mask, beta=beta)

    launches = scoring(divergence, (512, 896), (VOCABULARY, 896))
    assert launches.count <= 2100
    assert launches.factors == {torch.bfloat16}
    assert max(launches.results) <= 5e6


def test_a_table_of_uses_comes_from_the_host_once():
    """Graph capture refuses such a copy. The first call may come from a collector."""
    logits, uses = torch.empty(3, 5, requires_grad=True), torch.ones(2, 2, device="cpu")
    build = partial(safe.MaskedMultiCategorical, logits, nvec=[2, 3], uses=uses)
    with torch.inference_mode():
        build()
    with Launches() as launches:
        build().entropy().sum().backward()
    assert not launches.uploads
