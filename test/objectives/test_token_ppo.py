import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from support import NAN, assert_no_nan_in_backward, close
from torchrl_safe import TokenPPOLoss
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

OBJECTIVES = [{"objective": name} for name in ("ppo", "gspo", "cispo")]
OBJECTIVES += [{"objective": name, "dual_clip": 1.1} for name in ("ppo", "gspo")]
MODES = ["token_mean", "sequence_mean", "sequence_sum"]
COMMON = {"clip_epsilon": (0.1, 0.25), "kl_coeff": 0.3, "entropy_coeff": 0.2, "temperature": 0.7}
every_case = pytest.mark.parametrize(
    "options",
    [
        COMMON | chosen | {"aggregation": mode}
        for chosen, mode in itertools.product(OBJECTIVES, MODES)
    ],
    ids=lambda options: "-".join(map(str, list(options.values())[4:])),
)


def completions(advantage_shape=(9,)):
    logits, tokens = torch.randn(9, 5, 7), torch.randint(7, (9, 5))
    current = (logits / 0.7).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    nearby = ("old_log_prob", "ref_log_prob", "sampler_log_prob")
    entries = {name: current + 0.6 * torch.randn(9, 5) for name in nearby}
    mask = torch.arange(5) < torch.tensor([5, 3, 1, 0, 2, 4, 2, 1, 3])[:, None]
    entries |= {"logits": logits.requires_grad_(), "tokens": tokens, "mask": mask}
    return TensorDict(entries | {"advantage": torch.randn(advantage_shape)}, [9])


def by_the_papers(data, objective, aggregation, dual_clip=None, **_):
    """One sequence at a time, on its own tokens, with ratios where the papers have them."""
    rows = []
    for sequence in data[data["mask"].any(-1)]:
        kept = sequence["mask"]
        log_probs = (sequence["logits"][kept] / 0.7).log_softmax(-1)
        new = log_probs.gather(-1, sequence["tokens"][kept, None])[:, 0]
        old, advantage = sequence["old_log_prob"][kept], sequence["advantage"]
        advantage = advantage[kept] if advantage.numel() > 1 else advantage
        ratio = (new - old).exp()
        if objective == "gspo":
            ratio = ratio.prod().pow(1 / len(new)).expand_as(new)
            if advantage.numel() > 1:
                ratio = ratio.detach() * new.exp() / new.exp().detach()
        clipped = ratio.clamp(0.9, 1.25)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        if dual_clip:
            gain = torch.where(advantage < 0, torch.maximum(gain, dual_clip * advantage), gain)
        if objective == "cispo":
            gain = clipped.detach() * advantage * new
        odds = (sequence["ref_log_prob"][kept] - new).exp()
        kl, entropy = odds - odds.log() - 1, -(log_probs.exp() * log_probs).sum(-1)
        rows.append(
            {
                "loss_objective": -gain,
                "loss_kl": 0.3 * kl,
                "loss_entropy": -0.2 * entropy,
                "kl": kl,
                "entropy": entropy,
                "probs_ratio": ratio,
                "probs_ratio_clamped": clipped,
                "clip_fraction": (clipped != ratio).double(),
                "kl_approx": old - new,
                "mult_prob_error": (sequence["sampler_log_prob"][kept] - old).abs().exp(),
            }
        )

    def reduced(name):
        if aggregation == "token_mean" or not name.startswith("loss_"):
            return torch.cat([row[name] for row in rows]).mean()
        within = torch.mean if aggregation == "sequence_mean" else torch.sum
        return torch.stack([within(row[name]) for row in rows]).mean()

    return {name: reduced(name) for name in rows[0]}


def gradient(out, leaf):
    return torch.autograd.grad(sum(x for name, x in out.items() if name.startswith("loss_")), leaf)[
        0
    ]


@every_case
@pytest.mark.parametrize("advantage_shape", [(9,), (9, 1), (9, 5)])
def test_against_the_papers(options, advantage_shape):
    data, loss = completions(advantage_shape), TokenPPOLoss(**options)
    found, expected = loss(data), by_the_papers(data, **options)
    assert set(found.keys()) == expected.keys() == set(loss.out_keys)
    for name in expected:
        close(found[name], expected[name], 1e-10)
    close(gradient(found, data["logits"]), gradient(expected, data["logits"]), 1e-10)


@every_case
@pytest.mark.parametrize("advantage_shape", [(9,), (9, 5)])
def test_poison_changes_nothing(options, advantage_shape):
    loss = TokenPPOLoss(normalize_advantage=True, **options)
    assert_no_leak(loss, completions(advantage_shape), "mask")


@every_case
def test_an_all_zero_mask_gives_zeros(options):
    data = completions().set("mask", torch.zeros(9, 5))
    data["logits"] = torch.full((9, 5, 7), NAN, requires_grad=True)
    out = TokenPPOLoss(normalize_advantage=True, **options)(data)
    assert not any(out.values())
    assert not gradient(out, data["logits"]).any()


@every_case
def test_micro_batches_add_up(options):
    data, loss = completions(), TokenPPOLoss(**options)
    count = (data["mask"] if options["aggregation"] == "token_mean" else data["mask"].any(-1)).sum()
    parts = [
        gradient(loss(part, normalizer=count), data["logits"]) for part in data.split([3, 1, 5])
    ]
    close(sum(parts), gradient(loss(data), data["logits"]), 1e-10)


@pytest.mark.parametrize("advantage_shape", [(9,), (9, 5)])
def test_advantages_are_normalised_over_what_counts(advantage_shape):
    data = completions(advantage_shape)
    counted = data["advantage"][data["mask"] if len(advantage_shape) > 1 else data["mask"].any(-1)]
    found = TokenPPOLoss(normalize_advantage=True)(data)["loss_objective"]
    data["advantage"] = (data["advantage"] - counted.mean()) / counted.std()
    close(found, TokenPPOLoss()(data)["loss_objective"], 1e-10)


def test_a_soft_mask_weights_each_term_once():
    data = completions()
    loss = TokenPPOLoss(**COMMON)
    doubled = torch.cat([data, data[:2]])
    data["mask"] = data["mask"] * torch.tensor([1, 1] + [0.5] * 7)[:, None]
    torch.testing.assert_close(loss(data).to_dict(), loss(doubled).to_dict())


def test_log_probs_from_an_actor_under_other_keys():
    data = completions().exclude("sampler_log_prob")
    expected = TokenPPOLoss(**COMMON | {"kl_estimator": "k2"})(data)
    log_probs = (data["logits"] / 0.7).log_softmax(-1)

    def score(tokens):
        return log_probs.gather(-1, tokens[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(
            -1
        )

    actor = TensorDictModule(score, ["tokens"], [("new", "lp"), "entropy"])
    loss = TokenPPOLoss(actor, **COMMON | {"kl_estimator": "k2"})
    loss.set_keys(log_prob=("new", "lp"), mask=("masks", "reply"))
    data.rename_key_("mask", ("masks", "reply"))["logits"] = torch.zeros(9, 5, 7)  # stale
    torch.testing.assert_close(loss(data).to_dict(), expected.to_dict())
    assert "new" not in data
    gap = (score(data["tokens"])[0] - data["old_log_prob"])[data["masks", "reply"]]
    close(expected["mult_prob_error"], gap.abs().exp().mean())


@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
def test_given_log_probs_are_cleared_and_an_overflowed_ratio_is_clipped(options):
    data = completions().exclude("logits").set("advantage", torch.ones(9))
    data.update({"log_prob": -torch.rand(9, 5), "entropy": torch.rand(9, 5)})
    assert_no_leak(TokenPPOLoss(**options | COMMON), data, "mask")
    per_token = data.copy().set("advantage", torch.ones(9, 5))
    per_token["log_prob"] = data["log_prob"].clone().requires_grad_()
    assert_no_nan_in_backward(TokenPPOLoss(**options | COMMON), per_token, data["mask"])
    data["old_log_prob"] = torch.full((9, 5), -3000.0)
    out = TokenPPOLoss(**options)(data.set("log_prob", data["log_prob"].requires_grad_()))
    assert gradient(out, data["log_prob"]).isfinite().all()


def test_cispo_without_a_lower_bound():
    data = completions().set("old_log_prob", torch.full((9, 5), 50.0))
    assert TokenPPOLoss(objective="cispo", clip_epsilon=(1, 0.2))(data)["clip_fraction"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "trpo"},
        {"aggregation": "mean"},
        {"kl_estimator": "k9"},
        {"kl_coeff": -1},
        {"entropy_coeff": -1},
        {"temperature": -1},
        {"clip_epsilon": -0.1},
        {"clip_epsilon": (0.1, 0.2, 0.3)},
        {"dual_clip": 0.5},
        {"dual_clip": 3, "objective": "cispo"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        TokenPPOLoss(**options)


@pytest.mark.parametrize("key", ["tokens", "old_log_prob", "ref_log_prob", "advantage", "mask"])
def test_entries_that_are_short_or_missing(key):
    data, loss = completions((9, 5)), TokenPPOLoss(kl_coeff=0.1)
    with pytest.raises(ValueError, match=f"`{key}` has shape.*(off by one|prompt)"):
        loss(data.copy().set(key, data[key][:, 1:]))
    with pytest.raises(KeyError, match=f"`{key}` entry"):
        loss(data.exclude(key))


def test_a_short_mask_beside_given_log_probs():
    data = (
        completions()
        .exclude("logits")
        .update({"log_prob": torch.zeros(9, 5), "mask": torch.ones(9, 2)})
    )
    with pytest.raises(ValueError, match="prompt"):
        TokenPPOLoss()(data)


def test_padded_sequences():
    data, loss = completions(), TokenPPOLoss(**COMMON)
    expected = loss(data[:6]).to_dict()
    data["collector", "mask"] = torch.arange(9) < 6
    torch.testing.assert_close(loss(data).to_dict(), expected)
    assert_no_leak(loss, data, ("collector", "mask"))


def test_half_precision_log_probs_are_compared_in_float32():
    data = completions().exclude("logits").set("log_prob", -3 * torch.rand(9, 5)).to(torch.bfloat16)
    loss = TokenPPOLoss(kl_coeff=0.1)
    found, expected = loss(data), loss(data.double())
    for name in loss.out_keys:
        close(found[name], expected[name], 1e-5)


def test_a_mask_lines_up_from_the_left_and_may_end_in_1():
    data, keep = completions()[:5], torch.tensor([True, True, False, True, False])
    data["advantage"][~keep] = NAN
    whole = keep[:, None].expand(5, 5)
    expected = TokenPPOLoss()(data[keep].set("mask", whole[keep]))["loss_objective"]
    for mask in (keep, keep[:, None], whole[..., None]):
        close(TokenPPOLoss()(data.set("mask", mask))["loss_objective"], expected)


def test_a_float_under_loss_mask_key_is_a_weight():
    data = completions().set("weight", torch.tensor([2.0, 1, 0, 1, 1, 0, 1, 1, 1]))
    repeated = data[torch.repeat_interleave(data["weight"].long())]
    found = TokenPPOLoss(loss_mask_key="weight")(data)
    close(found["loss_objective"], TokenPPOLoss()(repeated)["loss_objective"])


def test_the_rollouts_logits_do_not_stand_in_for_a_live_log_prob():
    data = completions().detach()
    data["log_prob"] = data["old_log_prob"].clone().requires_grad_()
    with pytest.raises(ValueError, match="only `log_prob` requires grad"):
        TokenPPOLoss()(data)


def test_a_single_token_without_dimensions():
    entries = {"log_prob": -1.0, "old_log_prob": -1.5, "mask": True, "advantage": 1.0}
    close(TokenPPOLoss()(TensorDict(entries))["kl_approx"], -0.5)
