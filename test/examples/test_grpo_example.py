"""The GRPO example trains on its model's own log-probs, whatever that model's head does."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributions import Categorical, kl_divergence

from builders import tiny_models
from support import close
from torchrl_safe import TokenPPOLoss

grpo = pytest.importorskip("grpo")
pytestmark = pytest.mark.filterwarnings("ignore:Scoring from the model's logits")


def completions():
    sequence, attention = torch.randint(3, 30, (3, 6)), torch.ones(3, 6, dtype=torch.long)
    return sequence, attention, sequence[:, 3:], attention[:, 3:]


def own_log_probs(model, sequence, *_):
    log_probs = (model(sequence).logits[:, 2:-1] / 0.7).log_softmax(-1)
    return log_probs.gather(-1, sequence[:, 3:, None])[..., 0]


def assert_scores_as_the_model(model, skips_logits):
    scorer, batch = grpo.Scorer(model, 0.7), completions()
    found, expected = scorer(*batch), own_log_probs(model, *batch)
    close(found, expected, 1e-5)
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = (torch.autograd.grad(x.sum(), trained) for x in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert scorer.skips_logits == skips_logits


@pytest.mark.parametrize(
    ("family", "options", "skips_logits"),
    [
        ("Llama", {}, True),
        ("Gemma2", {"final_logit_softcapping": 0.5}, True),
        ("Cohere", {"logit_scale": 0.0625}, False),
        ("Granite", {"logits_scaling": 8.0}, False),
    ],
)
def test_each_kind_of_head(family, options, skips_logits):
    assert_scores_as_the_model(tiny_models.model(family, **options), skips_logits)


def test_a_half_precision_model_is_scored_from_hidden_states_with_its_own_rounding():
    scorer, batch = grpo.Scorer(tiny_models.model().bfloat16(), 0.7), completions()
    close(scorer(*batch), scorer.from_logits(*batch), 1e-5)
    assert scorer.skips_logits


def test_the_distiller_gives_the_kl_between_the_models_own_logits():
    model, teacher = tiny_models.model(), tiny_models.model("Gemma2", final_logit_softcapping=0.5)
    batch = completions()
    log_prob, divergence = grpo.Distiller(model, teacher, 0.7)(*batch)
    p, q = (Categorical(logits=each(batch[0]).logits[:, 2:-1] / 0.7) for each in (model, teacher))
    close(log_prob, own_log_probs(model, *batch), 1e-5)
    close(divergence, kl_divergence(p, q), 1e-5)
    with pytest.raises(ValueError, match="To distil"):
        grpo.Distiller(model, tiny_models.model("Granite", logits_scaling=8.0), 1)(*batch)


@pytest.mark.parametrize("target", ["v_proj", "lm_head"])
def test_a_new_adapter(target):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[target], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_models.model(), config).eval()
    assert_scores_as_the_model(model, skips_logits=target != "lm_head")
    batch = grpo.roll_out(model, tiny_models.tokenizer(), ["ab", "cd"], grpo.Settings())
    loss = TokenPPOLoss(grpo.as_actor(model, 1.0, "log_prob"))
    close(loss(batch.set("advantage", torch.ones(2)))["mult_prob_error"], 1, 1e-4)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("root", ["scorer", "model"])
def test_a_sharded_model(one_rank, root):
    model, batch = tiny_models.model(), completions()
    whole, scorer = copy.deepcopy(model), grpo.Scorer(model, 0.7)
    own_log_probs(whole, *batch).sum().backward()
    for part in (*model.model.layers, scorer if root == "scorer" else model):
        fully_shard(part, mesh=one_rank)
    scorer(*batch).sum().backward()
    for sharded, expected in zip(model.parameters(), whole.parameters(), strict=True):
        close(sharded.grad.full_tensor(), expected.grad, 1e-4)
    assert scorer.skips_logits == (root == "scorer")


@pytest.fixture
def settings(tmp_path):
    """For a checkpoint that is stored in bfloat16."""
    tiny_models.model().bfloat16().save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    return grpo.Settings(model=str(tmp_path), steps=15, max_new_tokens=4, lr=0.03)


def test_it_learns_in_float32(settings, capsys):
    assert grpo.load(settings)[1].dtype == torch.float32
    grpo.main(settings)
    rewards = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert rewards[0] < 0.15 and rewards[-1] > 0.5


def logged(name, capsys, settings, **changes):
    grpo.main(dataclasses.replace(settings, **changes))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    return [float(words[words.index(name) + 1]) for words in lines]


def test_the_objective_matters(settings, capsys):
    objectives = "ppo", "gspo", "cispo"
    kls = {logged("kl", capsys, settings, steps=2, objective=name)[-1] for name in objectives}
    assert len(kls) == 3


def test_it_distils_in_the_stored_dtype(settings, tmp_path, capsys):
    settings.dtype, teacher = "auto", tmp_path / "teacher"
    assert grpo.load(settings)[1].dtype == torch.bfloat16
    tiny_models.model().save_pretrained(teacher)
    (tokenizer := tiny_models.tokenizer()).save_pretrained(teacher)
    options = {"teacher": str(teacher), "steps": 6}
    kls = logged("teacher_kl", capsys, settings, **options, teacher_coeff=10)
    assert kls[-1] < 0.6 * kls[0]
    tokenizer.add_tokens("new")
    tokenizer.save_pretrained(teacher)
    with pytest.raises(SystemExit, match="another vocabulary"):
        logged("kl", capsys, settings, **options)


def test_an_answer_stops_at_any_text(settings):
    tokenizer, model = grpo.load(settings)
    settings.temperature, settings.max_new_tokens, settings.stop = 0, 5, ()
    whole = grpo.roll_out(model, tokenizer, ["ab"], settings)["tokens"]
    settings.stop = ("unseen", tokenizer.decode(whole[0, :2]))
    assert whole.shape == (1, 5)
    assert torch.equal(grpo.roll_out(model, tokenizer, ["ab"], settings)["tokens"], whole[:, :2])


@pytest.mark.parametrize(
    "options", [{"updates": 0}, {"group_size": 0}, {"max_new_tokens": 0}, {"stop": ("",)}], ids=str
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"--{next(iter(options)).replace('_', '-')} "):
        grpo.Settings(**options)


def test_it_stops_if_the_sampler_is_another_policy(settings, monkeypatch):
    monkeypatch.setattr(grpo, "positions", torch.zeros_like)
    with pytest.raises(SystemExit, match="differ between sampling and scoring"):
        grpo.main(settings)


def test_greedy_rollouts_repeat_and_are_scored_alike(settings):
    settings.temperature = 0
    tokenizer, model = grpo.load(settings)
    batch, again = (grpo.roll_out(model, tokenizer, ["ab", "cdef"], settings) for _ in range(2))
    assert torch.equal(batch["tokens"], again["tokens"])
    out = TokenPPOLoss(grpo.as_actor(model, 0, "log_prob"))(batch.set("advantage", torch.ones(2)))
    close(out["mult_prob_error"], 1, 1e-4)
