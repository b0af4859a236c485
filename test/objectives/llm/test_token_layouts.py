"""`TokenPPOLoss` on entries that are laid out as TorchRL lays them out."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from support import close
from torchrl_safe import TokenPPOLoss

pytestmark = pytest.mark.usefixtures("device")


def tokens():
    entries = {name: -torch.rand(3, 4) for name in ("log_prob", "old_log_prob", "advantage")}
    return TensorDict(entries | {"mask": torch.rand(3, 4).round() + torch.rand(3, 4)}, [3])


@pytest.mark.parametrize("written", [["log_prob"], ["log_prob", "logits"]])
def test_under_one_key_the_stored_log_prob_is_the_old_one(written):
    current = {"log_prob": torch.full((3, 4), -math.log(2)), "logits": torch.zeros(3, 4, 2)}
    actor = TensorDictModule(lambda _: tuple(current[key] for key in written), ["tokens"], written)
    loss = TokenPPOLoss(actor, kl_coeff=1, kl_estimator="k1")
    loss.set_keys(old_log_prob="log_prob", ref_log_prob="log_prob")
    data = tokens().set("tokens", torch.zeros(3, 4, dtype=torch.long))
    out = loss(data.set("log_prob", torch.full((3, 4), -math.log(4))))
    close(torch.stack([out["probs_ratio"], out["clip_fraction"], out["kl"].exp()]), [2, 1, 2])


@pytest.mark.parametrize("name", ["old_log_prob", "ref_log_prob", "sampler_log_prob"])
def test_one_key_is_refused_where_nothing_tells_the_two_apart(name):
    loss = TokenPPOLoss()
    loss.set_keys(**{name: ("log_prob",)})
    with pytest.raises(ValueError, match=f"`{name}` and `log_prob` are both"):
        loss(tokens())


def test_an_actor_may_rework_the_old_log_probs_that_it_reads():
    data = tokens()
    actor = TensorDictModule(
        lambda old: (old - 1, old), ["old_log_prob"], ["old_log_prob", "log_prob"]
    )
    close(TokenPPOLoss(actor)(data)["probs_ratio"], math.e)


@pytest.mark.parametrize("normalize", [False, True])
def test_an_advantage_for_each_row_may_end_in_two_ones(normalize):
    data, loss = tokens(), TokenPPOLoss(normalize_advantage=normalize)
    advantage = torch.randn(3)
    expected = loss(data.set("advantage", advantage)).to_dict()
    found = loss(data.set("advantage", advantage[:, None, None]))
    torch.testing.assert_close(found.to_dict(), expected)


def test_a_trailing_one_on_every_entry_changes_no_mean_over_the_tokens():
    data = tokens().set("mask", torch.rand(3, 4) < 0.7)
    loss = TokenPPOLoss(normalize_advantage=True)
    found = loss(data.apply(lambda x: x[..., None]))
    torch.testing.assert_close(found.to_dict(), loss(data).to_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "gspo"},
        {"aggregation": "sequence_mean"},
        {"aggregation": "sequence_sum"},
        {"normalize_advantage": "sequence"},
        {"normalize_advantage": True},  # under weights
        {"sampler_correction": "mask", "sampler_level": "sequence"},
    ],
    ids=str,
)
def test_a_trailing_one_is_refused_where_sequences_matter(options):
    with pytest.raises(ValueError, match=r"Reshape .* to `\[sequences, T\]`"):
        TokenPPOLoss(**options)(tokens().apply(lambda x: x[..., None]))
