"""The manual's recipes for language models, against plain formulas on the tokens that count."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

from support import close, needs_new
from torchrl_safe import TokenPPOLoss, approx_kl

pytestmark = pytest.mark.usefixtures("float64")
PAGE = (Path(__file__).parents[3] / "docs" / "llm-recipes.md").read_text("utf-8")


def run(heading):
    """The page's first block and then the one under `heading`; and every name that they set."""
    names = {}
    for text in (PAGE, PAGE.split(f"\n## {heading}\n")[1]):
        exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    return SimpleNamespace(**names)


def by_hand(r, advantage=None):
    """The log-probs over the vocabulary, those of the tokens, and PPO's loss at each."""
    log_p = (r.hidden @ r.weight.T).log_softmax(-1)
    new = log_p.gather(-1, r.tokens[..., None])[..., 0]
    ratio, advantage = (new - r.old).exp(), (r.advantage if advantage is None else advantage)
    gains = (each * advantage[:, None] for each in (ratio, ratio.clamp(0.8, 1.2)))
    return log_p, new, -torch.minimum(*gains)


def assert_same_loss(r, expected):
    found = r.out if torch.is_tensor(r.out) else r.out["loss_objective"]
    close(found, expected, 1e-10)
    ours, plain = (torch.autograd.grad(x, r.weight)[0] for x in (found, expected))
    assert plain.any()
    close(ours, plain, 1e-10)


def mean_of_means(r, losses, *groups):
    return sum(losses[rows][r.mask[rows]].mean() for rows in groups) / len(groups)


def test_the_entropy_filter():
    log_p, _, losses = by_hand(r := run("The tokens of highest entropy"))
    top = (-log_p.exp() * log_p).sum(-1)[r.mask].topk(3).indices
    assert_same_loss(r, losses[r.mask][top].sum() / 15)


def test_masking_a_sequence():
    _, new, losses = by_hand(r := run("Masking a sequence by its mean ratio"))
    drifts = [(r.old - new)[row][r.mask[row]].mean() for row in range(4)]
    kept = [row for row in range(4) if drifts[row] <= 0.1 or r.advantage[row] >= 0]
    assert 1 < len(kept) < 4
    assert_same_loss(r, losses[kept][r.mask[kept]].sum() / 15)


def test_a_mean_for_each_prompt():
    r = run("A mean for each prompt")
    assert_same_loss(r, mean_of_means(r, by_hand(r)[2], [0, 1], [2, 3]))


def test_one_rollout_over_several_rows():
    r = run("One rollout over several rows")
    losses = by_hand(r, advantage=torch.tensor([1.0, 1, -1, 0]))[2]
    assert_same_loss(r, mean_of_means(r, losses, [0, 1], [2], [3]))


def test_distillation():
    r = run("On-policy distillation")
    log_p, log_q = by_hand(r)[0], (r.teacher_hidden @ r.teacher_weight.T).log_softmax(-1)
    assert_same_loss(r, (log_p.exp() * (log_p - log_q)).sum(-1)[r.mask].mean())


def test_a_separate_sampler():
    r = run("A separate sampler")
    assert_same_loss(r, (by_hand(r)[2] * (r.old - r.sampled).exp().clamp_max(2))[r.mask].mean())


def test_dpo():
    r = run("DPO")
    gains = [(by_hand(r)[1] - r.old)[row][r.mask[row]].sum() for row in range(4)]
    assert_same_loss(r, -sum((0.1 * (gains[i] - gains[i + 1])).sigmoid().log() for i in (0, 2)) / 2)


@needs_new
def test_packed_fine_tuning_is_that_of_each_sequence_alone():
    r = run("Packed rows and supervised fine-tuning")
    labels = r.ids.where(r.is_answer, -100)
    parts = slice(4), slice(4, 7)
    close(r.out, sum(r.model(r.ids[:, x], labels=labels[:, x]).loss for x in parts) / 2)


def policies():
    logits = torch.randn(5, requires_grad=True)
    return logits, logits.log_softmax(0), torch.randn(5).log_softmax(0)


def gradient(x, logits):
    return torch.autograd.grad(x.sum(), logits, retain_graph=True)[0]


def test_what_each_estimators_gradient_estimates():
    logits, log_p, log_q = policies()
    p, q = log_p.exp(), log_q.exp()
    trained = {"k1": 0 * p, "k2": p * (log_p - log_q), "k3": q * (log_q - log_p)}
    for name, divergence in (trained | {"abs": (p - q).abs()}).items():
        on_average = p.detach() * approx_kl(log_p, log_q, estimator=name)
        close(gradient(on_average, logits), gradient(divergence, logits), 1e-10)


@pytest.mark.parametrize("estimator", ["k1", "k3"])
def test_weighted_by_the_ratio_it_is_the_kl_on_the_old_policys_tokens(estimator):
    (logits, log_p, log_q), old = policies(), torch.randn(5).log_softmax(0)
    entries = {"log_prob": log_p, "ref_log_prob": log_q, "old_log_prob": old, "mask": old.exp()}
    loss = TokenPPOLoss(kl_coeff=1, kl_estimator=estimator, weight_kl_by_ratio=True)
    found = loss(TensorDict(entries | {"advantage": torch.ones(5)})[None])["loss_kl"]
    expected = (log_p.exp() * (log_p - log_q)).sum()
    close(found, expected, 1e-10)
    close(gradient(found, logits), gradient(expected, logits), 1e-10)
