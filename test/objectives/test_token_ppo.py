import itertools
import math
import pickle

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


def scores(data):
    log_probs = data["logits"].log_softmax(-1)
    picked = log_probs.gather(-1, data["tokens"][..., None])[..., 0]
    return picked, -(log_probs.exp() * log_probs).sum(-1)


@every_case
@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 5), (9, 5, 1)])
def test_an_objective_weight_scales_the_normalised_advantage_and_nothing_else(options, shape):
    data, options = completions((9, 5)), options | {"sampler_correction": "truncate"}
    weight = (torch.rand(shape) * (torch.rand(shape) < 0.6)).requires_grad_()
    loss = TokenPPOLoss(normalize_advantage=True, **options)
    found = loss(data.copy().set("objective_weight", weight))
    counted = data["advantage"][data["mask"]]
    normalised = (data["advantage"] - counted.mean()) / counted.std()
    expected = TokenPPOLoss(**options)(data.set("advantage", normalised * weight.view(9, -1)))
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=1e-10, atol=1e-10)
    assert torch.autograd.grad(found["loss_objective"], weight, None, True, allow_unused=True) == (
        None,
    )
    close(gradient(found, data["logits"]), gradient(expected, data["logits"]), 1e-10)


@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
@pytest.mark.parametrize("old", [-3000.0, -math.inf])
def test_an_objective_weight_of_zero_holds_against_an_overflowed_ratio(options, old):
    data = completions().update(
        {"advantage": -torch.ones(9), "objective_weight": torch.arange(9) > 0}
    )
    expected = TokenPPOLoss(**options)(data)
    data["old_log_prob"][0] = old
    found = TokenPPOLoss(**options)(data)
    assert found["loss_objective"] == expected["loss_objective"]
    close(gradient(found, data["logits"]), gradient(expected, data["logits"]), 0)


@pytest.mark.parametrize("shape", [(9,), (9, 5)])
def test_an_objective_weight_is_read_where_tokens_count_and_only_there(shape):
    data = completions().set("objective_weight", torch.rand(shape))
    loss = TokenPPOLoss(weight_kl_by_ratio=True, with_entropy=True, kl_coeff=0.1)
    assert_no_leak(loss, data, "mask")
    data["objective_weight"][0] = NAN
    assert loss(data)["loss_objective"].isnan()
    with pytest.raises(ValueError, match="`objective_weight` has shape"):
        loss(data.set("objective_weight", torch.ones(9, 4)))


@pytest.mark.parametrize("objective", ["ppo", "gspo"])
def test_the_kl_is_weighted_by_each_tokens_own_ratio(objective):
    data = completions()
    found = TokenPPOLoss(objective=objective, kl_coeff=0.3, weight_kl_by_ratio=True)(data)
    new = scores(data)[0]
    ratio, odds = ((new - data["old_log_prob"]).exp(), (data["ref_log_prob"] - new).exp())
    kl = (odds - odds.log() - 1)[data["mask"]]
    expected = {"loss_kl": 0.3 * (ratio[data["mask"]] * kl).mean()}
    close(found["loss_kl"], expected["loss_kl"], 1e-10)
    close(found["kl"], kl.mean(), 1e-10)
    close(*(gradient(x, data["logits"]) for x in (found.select("loss_kl"), expected)), 1e-10)


def test_entropy_is_a_metric_without_a_bonus():
    data, loss = completions(), TokenPPOLoss(with_entropy=True)
    log_prob, entropy = scores(data)
    plain = TokenPPOLoss()(data).to_dict()
    expected = plain | {"entropy": entropy[data["mask"]].mean()}
    assert "entropy" not in plain and set(loss.out_keys) == expected.keys() - {"kl"}
    torch.testing.assert_close(loss(data).to_dict(), expected)
    data = data.exclude("logits").set("log_prob", log_prob)
    with pytest.raises(KeyError, match="`entropy` entry"):
        loss(data)
    data["entropy"] = entropy.where(data["mask"], NAN)
    torch.testing.assert_close(TokenPPOLoss()(data).to_dict(), expected)
    data["entropy"] = torch.rand(9)  # an entry that is not the tokens', which nobody asked for
    torch.testing.assert_close(TokenPPOLoss()(data).to_dict(), plain)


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
        {"normalize_advantage": "segment"},
        {"sampler_correction": "clip"},
        {"sampler_level": "row"},
        {"sampler_bounds": 2},
        {"sampler_bounds": (2, 0.5)},
        {"sampler_bounds": (-1, 2)},
        {"sampler_bounds": (0, NAN)},
        {"fill": "ones"},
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


def test_gspo_clips_a_sequence_that_the_old_policy_ruled_out():
    log_prob = torch.tensor([[-1.0, -1]], requires_grad=True)
    entries = {"log_prob": log_prob, "old_log_prob": [[-math.inf, -1]], "mask": [[True, True]]}
    data = TensorDict({k: torch.as_tensor(v) for k, v in entries.items()}, [1])
    out = TokenPPOLoss(objective="gspo")(data.set("advantage", torch.ones(1)))
    close(out["loss_objective"], -1.2)
    assert not gradient(out, log_prob).any()


def packed(data):
    """Three sequences to a row, under ids that come back, and with others under the mask."""
    data = data.copy()
    data["advantage"] = data["advantage"].reshape(9, -1).expand(9, 5)
    ids = (torch.arange(9) % 2)[:, None].expand(9, 5)
    data["segment_ids"] = ids.where(data["mask"] != 0, torch.randint(-1, 3, (9, 5)))
    return TensorDict({k: x.reshape(3, 15, *x.shape[2:]) for k, x in data.items()}, [3])


@every_case
@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize(
    ("advantage_shape", "normalize", "sampler"),
    [
        ((9,), False, {"sampler_correction": "truncate"}),
        ((9,), "sequence", {"sampler_correction": "truncate", "sampler_level": "sequence"}),
        ((9, 5), True, {"sampler_correction": "mask", "sampler_level": "sequence"}),
        ((9, 5), "sequence", {}),
    ],
)
def test_packed_equals_padded(options, is_soft, advantage_shape, normalize, sampler):
    data = completions(advantage_shape).set("sampler_mask", torch.rand(9, 5) < 0.8)
    data["mask"][[0, 5], [2, 0]] = False  # a tool's output, and a prompt
    if is_soft:
        data["mask"] = data["mask"] * (0.1 + torch.rand(9, 5))
    loss = TokenPPOLoss(normalize_advantage=normalize, **options, **sampler)
    found, expected = loss(packed(data)), loss(data)
    assert set(found.keys()) == set(loss.out_keys)
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=1e-10, atol=1e-10)
    close(gradient(found, data["logits"]), gradient(expected, data["logits"]), 1e-10)


@pytest.mark.parametrize("is_for_each_row", [False, True])
def test_a_packed_batch_is_normalised_over_its_sequences(is_for_each_row):
    data = completions()
    if is_for_each_row:
        data["advantage"] = data["advantage"][:3].repeat_interleave(3)
    data["mask"] = data["mask"] * torch.rand(9, 5)
    rows = packed(data)
    if is_for_each_row:
        rows["advantage"] = rows["advantage"][:, 0]
    found = TokenPPOLoss(normalize_advantage=is_for_each_row or "sequence")(rows)
    counted = data["advantage"][data["mask"].any(-1)]
    data["advantage"] = (data["advantage"] - counted.mean()) / counted.std()
    close(found["loss_objective"], TokenPPOLoss()(data)["loss_objective"], 1e-10)


@pytest.mark.parametrize("objective", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize(("correction", "level"), [("mask", "token"), ("truncate", "sequence")])
def test_poison_in_a_packed_and_corrected_batch(objective, correction, level):
    options = {"sampler_correction": correction, "sampler_level": level, "objective": objective}
    loss = TokenPPOLoss(normalize_advantage="sequence", aggregation="sequence_mean", **options)
    data = packed(completions().set("sampler_mask", (torch.rand(9, 5) < 0.8).double()))
    assert_no_leak(loss, data, "mask")
    sampled = data.select("sampler_mask", "sampler_log_prob")
    assert_no_leak(lambda entries: loss(data.copy().update(entries)), sampled, "sampler_mask")
    assert_no_nan_in_backward(loss, data, data["mask"])
    out = loss(data.set("mask", torch.zeros(3, 15)))
    assert not any(out.values())


@pytest.mark.parametrize("shape", [(9,), (9, 1)])
def test_one_id_for_each_row_is_refused(shape):
    data = completions().set("segment_ids", torch.zeros(shape, dtype=torch.long))
    with pytest.raises(ValueError, match=r"`segment_ids` has shape .* an entry for each"):
        TokenPPOLoss()(data)


def weights_and_metrics(ratios, correction, level="token", **entries):
    """On policy and with advantages of -1, the gradient of the summed loss is the weight."""
    old = -torch.ones(1, len(ratios))
    data = {"log_prob": old.clone().requires_grad_(), "old_log_prob": old, "advantage": old}
    data |= {"sampler_log_prob": old - torch.tensor(ratios).log(), "mask": old < 0}
    data = TensorDict(data | {k: torch.tensor([v]) for k, v in entries.items()}, [1])
    data["sampler_log_prob"].requires_grad_()
    loss = TokenPPOLoss(sampler_correction=correction, sampler_bounds=(0.5, 2), sampler_level=level)
    out = loss(data, normalizer=1)
    out["loss_objective"].backward()
    assert data["sampler_log_prob"].grad is None
    return data["log_prob"].grad[0], out


@pytest.mark.parametrize(
    ("correction", "expected"), [("truncate", [1, 2, 0.5]), ("mask", [1, 0, 0])]
)
def test_sampler_weights_for_each_token(correction, expected):
    weights, out = weights_and_metrics([NAN, 4, 0.25], correction, sampler_mask=[False, True, True])
    close(weights, expected)
    close(out["mult_prob_error"], 4)
    close(out["sampler_ratio"], 2.125)
    close(out["sampler_cut_fraction"], 1)


@pytest.mark.parametrize(("correction", "cut"), [("truncate", 2), ("mask", 0)])
def test_sampler_weights_for_each_sequence(correction, cut):
    entries = {"sampler_mask": [1, 0, 1, 1, 1, 1], "segment_ids": [0, 0, 0, 1, 1, 1]}
    entries["mask"] = [1, 1, 0.5, 1, 0, 1]  # a weight is no exponent
    weights, out = weights_and_metrics(
        [6, NAN, 0.25, 1.5, 9, 1.5], correction, "sequence", **entries
    )
    close(weights, [1.5, 1, 0.75, cut, 0, cut])
    close(out["sampler_ratio"], (1.5 * 1.5 + 2 * 2.25) / 3.5)
    close(out["sampler_cut_fraction"], 2 / 3.5)


@pytest.mark.parametrize("correction", ["truncate", "mask"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_nan_from_the_sampler_shows(correction, level):
    assert weights_and_metrics([NAN, 1], correction, level)[1]["loss_objective"].isnan()


@pytest.mark.parametrize("options", OBJECTIVES, ids=str)
def test_the_sampler_weights_the_objective_alone(options):
    data = completions((9, 5))
    found = TokenPPOLoss(sampler_correction="truncate", **options, **COMMON)(data)
    data["advantage"] *= (data["old_log_prob"] - data["sampler_log_prob"]).exp().clamp_max(2)
    expected = by_the_papers(data, aggregation="token_mean", **options)
    for name in expected:
        close(found[name], expected[name], 1e-10)
    close(gradient(found, data["logits"]), gradient(expected, data["logits"]), 1e-10)


@pytest.mark.parametrize("objective", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize("old", [-3000.0, -math.inf])
def test_a_weight_of_0_holds_against_an_overflowed_ratio(objective, old):
    data = completions().update(
        {"old_log_prob": torch.full((9, 5), old), "advantage": -torch.ones(9)}
    )
    out = TokenPPOLoss(objective=objective, sampler_correction="mask", sampler_bounds=(0.5, 2))(
        data
    )
    assert out["loss_objective"] == 0
    assert not gradient(out, data["logits"]).any()


def test_bad_entries_for_packing_and_the_sampler():
    data, loss = completions(), TokenPPOLoss(sampler_correction="mask")
    with pytest.raises(KeyError, match="`sampler_log_prob` entry"):
        loss(data.exclude("sampler_log_prob"))
    for key in ("segment_ids", "sampler_mask"):
        with pytest.raises(ValueError, match=f"`{key}` has shape"):
            loss(data.copy().set(key, data["tokens"][:, 1:]))
    with pytest.raises(TypeError, match="`segment_ids` must have an integer dtype"):
        loss(data.copy().set("segment_ids", torch.zeros(9, 5)))
    with pytest.raises(RuntimeError, match="`sampler_mask` holds a negative"):
        loss(data.cpu().set("sampler_mask", -torch.ones(9, 5, device="cpu")))


def test_masks_and_ids_may_be_overwritten_before_backward():
    data = completions().set("sampler_mask", torch.rand(9, 5) < 0.8)
    options = {"sampler_correction": "truncate", "sampler_level": "sequence"}
    loss = TokenPPOLoss(objective="gspo", aggregation="sequence_mean", **options)
    expected = gradient(loss(data), data["logits"])
    rows = packed(data.set("mask", data["mask"].double()))
    out = loss(rows)
    rows.select("mask", "sampler_mask", "segment_ids").zero_()
    close(gradient(out, data["logits"]), expected, 1e-10)


class Attention(torch.nn.Module):
    """NaN where the attention mask is all zeros."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(7, 7)

    def forward(self, tokens, attention):
        x = self.table(tokens)
        return (x @ x.mT).masked_fill(attention[:, None] == 0, -math.inf).softmax(-1) @ x


def attending(**options):
    data = completions().exclude("logits").set("attention", torch.ones(9, 5, dtype=torch.long))
    actor = TensorDictModule(Attention(), ["tokens", "attention"], ["logits"])
    return data, TokenPPOLoss(actor, **options), actor.module.table.weight


def test_the_actor_never_sees_a_padded_row():
    data, loss, weight = attending()
    expected = loss(data[2:])
    data["collector", "mask"] = torch.arange(9) >= 2
    data["attention"][:2] = 0
    found = loss(data)
    torch.testing.assert_close(found.to_dict(), expected.to_dict())
    close(gradient(found, weight), gradient(expected, weight), 1e-10)
    assert not data["attention"][:2].any()
    assert_no_leak(loss, data, ("collector", "mask"))
    data["collector", "mask"].zero_()
    assert not gradient(loss(data), weight).any()


@pytest.mark.parametrize("batch_size", [(9,), (9, 5)])
@pytest.mark.parametrize("fill", ["zeros", "copy"])
def test_a_masked_token_in_a_row_that_counts_stays_context(batch_size, fill):
    data, seen = completions((9, 5)), []
    logits, data.batch_size = data.pop("logits"), batch_size
    actor = TensorDictModule(
        lambda tokens, _: seen.append(tokens) or logits, ["tokens", "valid"], ["logits"]
    )
    expected = TokenPPOLoss()(data.copy().set("logits", logits))
    data.update({"valid": data["mask"], "mask": torch.ones(9, 5, dtype=torch.bool)})
    found = TokenPPOLoss(actor, loss_mask_key="valid", fill=fill)(data)
    torch.testing.assert_close(found.to_dict(), expected.to_dict())
    data["tokens"][3] = data["tokens"][0] * (fill == "copy")  # the one row with no token
    assert torch.equal(seen[0], data["tokens"])


def test_the_actor_may_write_the_masks_and_the_old_log_probs():
    data = completions().set("valid", torch.arange(9) < 6)
    expected = TokenPPOLoss()(data[:6]).to_dict()
    for key in ("valid", "mask", "old_log_prob"):
        actor = TensorDictModule(
            lambda _, key=key: (data["logits"], data[key]), ["tokens"], ["logits", key]
        )
        found = TokenPPOLoss(actor, loss_mask_key="valid")(data.exclude(key))
        torch.testing.assert_close(found.to_dict(), expected)


def test_a_weight_in_a_padded_row_is_not_read():
    data = completions().update(
        {"weight": torch.rand(9), ("collector", "mask"): torch.arange(9) < 6}
    )
    assert_no_leak(TokenPPOLoss(loss_mask_key=["auto", "weight"]), data, ("collector", "mask"))


@pytest.mark.parametrize("selected", [("loss_objective",), ("entropy", "sampler_ratio")])
def test_select_out_keys(selected):
    data, loss = completions(), TokenPPOLoss(entropy_coeff=0.1, sampler_correction="mask")
    everything, listed = loss(data).to_dict(), loss.out_keys
    assert everything.keys() == {*listed, "kl"}  # which has no coefficient, and needs its entry
    assert loss.select_out_keys(*selected).out_keys == list(selected)
    torch.testing.assert_close(loss(data).to_dict(), {key: everything[key] for key in selected})
    by_keyword = loss(**data.to_dict())
    close(by_keyword if len(selected) == 1 else by_keyword[0], everything[selected[0]])
    with pytest.raises(ValueError, match="`out_keys` must be one of"):
        loss.select_out_keys("loss_kl")
    assert loss.reset_out_keys().out_keys == listed
    torch.testing.assert_close(loss(data).to_dict(), everything)


def test_a_pickle_without_the_newer_options():
    data, loss, _ = attending(kl_coeff=0.1)
    data["collector", "mask"] = torch.arange(9) >= 2
    older = pickle.loads(pickle.dumps(loss))
    for name in ("sampler_correction", "sampler_bounds", "sampler_level", "_fill"):
        del vars(older)[name]
    del vars(older)["weight_kl_by_ratio"], vars(older)["with_entropy"]
    del vars(older.tensor_keys)["objective_weight"]
    del vars(older.tensor_keys)["segment_ids"], vars(older.tensor_keys)["sampler_mask"]
    assert (older.in_keys, older.out_keys, older.fill) == (loss.in_keys, loss.out_keys, loss.fill)
    torch.testing.assert_close(older(data).to_dict(), loss(data).to_dict())
