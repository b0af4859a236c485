"""The drop-ins on what `ChatEnv`, `TransformersWrapper` and `MCAdvantage` really deliver."""

import copy

import pytest
import torch
from tensordict import TensorDict, lazy_stack, set_list_to_stack
from torchrl.data import History, LazyStackStorage, ReplayBuffer
from torchrl.envs.llm import ChatEnv, RetrieveLogProb
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives import llm as stock

import torchrl_safe as safe
from builders import tiny_models
from support import MASK, NAN, VERSION, assert_same, close, results
from watching import Launches

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS, OLD, REF = ("tokens", "full"), ("log_probs", "full"), ("next", "ref_log_probs", "full")
ASSISTANT, ATTENTION = ("masks", "all_assistant_mask"), ("masks", "all_attention_mask")
TEMPLATE = {"chat_template_name": "chatml_format"}
LOSSES = {
    "GRPOLoss": {"masking_strategy": "rlhf", "kl_to_ref_coeff": 0.3},
    "SFTLoss": {"kl_to_ref_coeff": 0.3, "tokenizer_kwargs": TEMPLATE},
}


@pytest.fixture(scope="module", params=[False, True], ids=["ragged", "padded"])
def rollout(request):
    """A policy that has moved a little, and a batch that it gave before that."""
    torch.manual_seed(0)
    model, tokenizer = tiny_models.model(), tiny_models.tokenizer()
    model.generation_config.suppress_tokens = [0, 1, 2, 3, 4]
    options = {"tokenizer": tokenizer, "input_mode": "history", "pad_output": request.param}
    options |= TEMPLATE
    sampling = {"max_new_tokens": 4, "do_sample": True}
    sample = TransformersWrapper(model, generate_kwargs=sampling, **options)
    score = TransformersWrapper(model, generate=False, **options)
    reference = TransformersWrapper(
        tiny_models.model(), generate=False, log_probs_key="ref_log_probs", **options
    )
    env = ChatEnv(batch_size=(4,), tokenizer=tokenizer)
    advantages = stock.MCAdvantage(2) if VERSION >= 14 else None  # older ones fail on this batch
    buffer = ReplayBuffer(storage=LazyStackStorage(4), transform=advantages)
    with torch.no_grad(), set_list_to_stack(True):
        queries = TensorDict(query=["ab", "ab", "cdefg", "cdefg"], batch_size=[4])
        data = score(env.step(sample(env.reset(queries))))
        data = RetrieveLogProb(reference, tokenizer=tokenizer, assistant_only=False)(data)
        data["next", "reward"] = torch.rand(4, 1, 1)
        data["next", "done"] = torch.ones(4, 1, dtype=torch.bool)
        buffer.extend(data.set("advantage", torch.randn(4, 1, 1)))
        model.lm_head.weight.add_(0.1 * torch.randn_like(model.lm_head.weight))
    return score, buffer[:]


def outputs(library, name, actor, data, **options):
    options = copy.deepcopy(LOSSES[name]) | options  # SFTLoss adds to its `tokenizer_kwargs`
    found = results(getattr(library, name)(actor, **options), data)
    return {k: x for k, x in found.items() if isinstance(x, torch.Tensor) and "buffer" not in k}


def kl_by_hand(actor, data):
    """The mean of k3 over the assistant's tokens, one unpadded row at a time."""
    terms = []
    for row in data.unbind(0):
        tokens, chosen, ref = (row[key][row[ATTENTION]] for key in (TOKENS, ASSISTANT, REF))
        log_probs = actor.model(tokens[None]).logits[0, :-1].log_softmax(-1)
        gap = (ref[1:] - log_probs.gather(-1, tokens[1:, None])[:, 0])[chosen[1:]]
        terms.append(gap.exp() - gap - 1)
    return torch.cat(terms).mean()


@pytest.mark.parametrize("strategy", ["sft", "rlhf"])
def test_grpo_has_stocks_objective_and_gradient(rollout, strategy):
    options = {"masking_strategy": strategy, "kl_to_ref_coeff": None}
    ours, theirs = (outputs(library, "GRPOLoss", *rollout, **options) for library in (safe, stock))
    assert_same(ours, theirs, skip=("clip_fraction", "kl_approx", "entropy"), tol=1e-5)
    left = {"as_padded_tensor": True, "padding_side": "left"}
    share = rollout[1].get(ASSISTANT, **left).float().mean()
    assert ours["clip_fraction"] > 0
    for name in ("clip_fraction", "kl_approx"):
        close(ours[name] * share, theirs[name], 1e-5)


@pytest.mark.parametrize("has_masks", [False, True])
def test_sft_has_stocks_loss_and_gradient(rollout, has_masks):
    actor, data = rollout
    ours = outputs(
        safe, "SFTLoss", actor, data if has_masks else data.exclude("masks"), kl_to_ref_coeff=None
    )
    assert_same(ours, outputs(stock, "SFTLoss", actor, data, kl_to_ref_coeff=None), tol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_the_kl_is_a_mean_over_the_assistants_tokens(rollout, name):
    close(outputs(safe, name, *rollout)["kl_to_ref"], kl_by_hand(*rollout), 1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_nan_logits_under_the_mask_change_nothing(rollout, name):
    actor, data = rollout
    expected = outputs(safe, name, actor, data)
    poison = torch.zeros(max(len(row[TOKENS]) for row in data.unbind(0)), 1)
    poison[:10] = NAN
    with actor.model.lm_head.register_forward_hook(lambda _, __, logits: logits + poison):
        assert_same(outputs(safe, name, actor, data), expected, tol=0)


def test_the_generic_strategy_leaves_out_the_token_that_nothing_predicts(rollout):
    actor, data = rollout
    with torch.no_grad():
        data = actor(data.copy())
    found = outputs(safe, "GRPOLoss", actor, data, masking_strategy="generic")
    close(torch.stack([found["ESS"], found["clip_fraction"], found["kl_approx"]]), [1, 0, 0], 1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_row_is_left_out_and_left_alone(rollout, name):
    actor, data = rollout
    expected = outputs(safe, name, actor, data[1:])
    data = data.clone().set(MASK, torch.arange(4) > 0)
    data[0][OLD].fill_(NAN), data[0][REF].fill_(NAN), data[0][ATTENTION].fill_(False)
    assert_same(outputs(safe, name, actor, data), expected, tol=1e-5)
    assert data[0][OLD].isnan().all() and not data[0][ATTENTION].any()


@pytest.mark.parametrize("name", LOSSES)
def test_a_plain_tensordict_that_holds_stacks_as_the_env_gives_it(rollout, name):
    actor, data = rollout
    plain = TensorDict({key: data.get(key) for key in data.keys()}, [4])  # noqa: SIM118
    assert_same(outputs(safe, name, actor, plain), outputs(safe, name, actor, data), tol=1e-6)


def test_a_batch_of_two_dimensions(rollout):
    actor, data = rollout
    if VERSION < 15 and not actor.pad_output:
        pytest.skip("Before 0.15, the wrapper raises as it pads a stack of ragged stacks")
    found = outputs(safe, "GRPOLoss", actor, lazy_stack([data[:2], data[2:]]))
    assert_same(found, outputs(safe, "GRPOLoss", actor, data), tol=1e-5)


def scorer(input_mode="tokens", **options):
    options |= {"tokenizer": tiny_models.tokenizer(), "input_mode": input_mode}
    return TransformersWrapper(tiny_models.model(), generate=False, **options)


def token_rows(*lengths):
    rows = []
    for length in lengths:
        entries = {TOKENS: torch.randint(3, 9, (length,)), OLD: -3 - torch.rand(length)}
        entries |= {("tokens", "prompt"): entries[TOKENS][:2], "advantage": torch.randn(1, 1)}
        rows.append(TensorDict(entries | {ATTENTION: torch.ones(length, dtype=torch.bool)}))
    return rows


@pytest.mark.parametrize("fill", ["copy", "zeros"])
@pytest.mark.parametrize("lengths", [(6, 6, 6), (7, 4, 6), (4, 7, 6)], ids=str)
def test_poisoned_tokens_in_a_masked_row_never_reach_the_wrapper(lengths, fill):
    actor, rows = scorer(pad_output=len(set(lengths)) == 1), token_rows(*lengths)
    data, options = lazy_stack(rows), {"masking_strategy": "sft", "kl_to_ref_coeff": None}
    expected = outputs(stock, "GRPOLoss", actor, data[1:], **options)
    rows[0][TOKENS].fill_(-100), rows[0][ATTENTION].fill_(False)
    data[MASK] = torch.arange(3) > 0
    found = outputs(safe, "GRPOLoss", actor, data, fill=fill, **options)
    assert_same(found, expected, skip=("clip_fraction", "kl_approx", "entropy"), tol=1e-5)
    assert (rows[0][TOKENS] == -100).all()


def test_a_ragged_row_that_the_wrapper_shortens_is_refused():
    rows = token_rows(7, 5)
    rows[1][ATTENTION][-1] = False
    with pytest.raises(ValueError, match=r"`logits` have the lengths \[7, 4\]"):
        safe.GRPOLoss(scorer())(lazy_stack(rows))


@pytest.mark.parametrize("strategy", ["sft", "generic"])
def test_the_backward_pass_over_ragged_rows_grows_with_their_number(strategy):
    actor, moved = scorer(), []
    keys = list(actor.out_keys)
    for repeats in (2, 20):
        out = safe.GRPOLoss(actor, masking_strategy=strategy)(
            lazy_stack(token_rows(*[5, 7] * repeats))
        )
        with Launches() as launches:
            out.loss_objective.backward()
        moved.append(launches.bytes)
    assert moved[1] <= 10 * moved[0]
    assert actor.out_keys == keys and "forward" not in vars(actor)


def chat_with_a_tool(actor):
    """As an environment leaves it: the first turn is the prompt, and no mask is the assistant's."""
    turns = [("user", "ab"), ("assistant", "cd"), ("tool", "efg"), ("assistant", "h")]
    history = History.from_chats([[{"role": role, "content": text} for role, text in turns]] * 2)
    with torch.no_grad(), set_list_to_stack(True):
        data = actor(TensorDict({("history", "full"): history}, [2]).to_lazystack(0))
    first = int(data[0][ASSISTANT].int().argmax())
    data["tokens", "prompt"] = data[TOKENS][:, :first]
    return data.exclude(ASSISTANT).set("advantage", torch.ones(2, 1, 1))


def entropy_by_hand(actor, tokens, chosen):
    """Its mean over the chosen tokens of rows without padding."""
    logits = actor.model(tokens).logits[:, :-1]
    return torch.distributions.Categorical(logits=logits).entropy()[chosen[:, 1:]].mean()


@pytest.mark.parametrize("name", ["GRPOLoss", "DAPO"])
@pytest.mark.parametrize("pad_output", [False, True])
def test_the_default_strategy_trains_no_token_of_a_tool(pad_output, name):
    actor = scorer("history", pad_output=pad_output, **TEMPLATE)
    data, loss = chat_with_a_tool(actor), getattr(safe, name)
    own, start = torch.zeros_like(data[TOKENS], dtype=torch.bool), data["tokens", "prompt"].shape[1]
    own[:, [start, start + 1, -3]] = True
    assert actor.tokenizer.decode(data[0][TOKENS][own[0]]) == "cdh"
    close(loss(actor)(data).entropy, entropy_by_hand(actor, data[TOKENS], own), 1e-5)

    own[:, start:] = True
    found = loss(actor, masking_strategy="sft")(data).entropy
    close(found, entropy_by_hand(actor, data[TOKENS], own), 1e-5)


def test_the_default_strategy_is_stocks_on_a_single_turn(rollout):
    ours = outputs(safe, "GRPOLoss", *rollout, masking_strategy=None, kl_to_ref_coeff=None)
    theirs = outputs(stock, "GRPOLoss", *rollout, masking_strategy="sft", kl_to_ref_coeff=None)
    assert_same(ours, theirs, skip=("clip_fraction", "kl_approx", "entropy"), tol=1e-5)


def padding_with_the_end_token(input_mode="tokens", **options):
    actor = scorer(input_mode, **options)
    actor.tokenizer.pad_token = tiny_models.END
    actor.model.generation_config.eos_token_id = [2, 3]
    return actor


@pytest.mark.parametrize("is_repaired", [False, True])
def test_an_end_token_that_is_also_the_pad_token_is_trained(is_repaired):
    """The responses end late, at once, never, and with another of the model's end tokens."""
    actor = padding_with_the_end_token(pad_output=True)
    tokens = torch.tensor(
        [[8, 9, 10, 11, 2, 2], [9, 8, 2, 2, 2, 2], [8, 8, 9, 10, 11, 12], [9, 9, 10, 3, 2, 2]]
    )
    lengths = torch.tensor([[5], [3], [6], [4]])
    attended, own = torch.arange(6) < lengths, (torch.arange(6) < lengths) & (torch.arange(6) >= 2)
    data = TensorDict({TOKENS: tokens, ATTENTION: attended if is_repaired else tokens != 2}, [4])
    with torch.no_grad():
        data[OLD] = data[REF] = actor(data.copy())[OLD]
    data.update({("tokens", "prompt"): tokens[:, :2], "advantage": torch.randn(4, 1, 1)})

    out = safe.GRPOLoss(actor, kl_to_ref_coeff=1.0)(data)
    log_probs = actor.model(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])
    policy_gradient = -(log_probs * data["advantage"])[own[:, 1:]].mean()
    weight = actor.model.lm_head.weight
    (found,) = torch.autograd.grad(out.loss_objective + out.loss_kl_to_ref, weight)
    close(found, torch.autograd.grad(policy_gradient, weight)[0], 1e-5)
    close(torch.stack([out.ESS, out.clip_fraction, out.kl_to_ref]), [1, 0, 0], 1e-5)


def test_ragged_rows_from_which_the_wrapper_cuts_the_end_token_are_refused():
    actor, data = padding_with_the_end_token(), lazy_stack(token_rows(4, 6))
    with pytest.raises(ValueError, match=r"pad_output=True.*masking_strategy"):
        safe.GRPOLoss(actor)(data)
    assert safe.GRPOLoss(actor, masking_strategy="sft")(data).loss_objective.isfinite()


def test_sft_trains_an_end_token_that_is_also_the_pad_token_and_no_token_of_a_tool():
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    actor = padding_with_the_end_token("history", chat_template=template, pad_output=True)
    data = chat_with_a_tool(actor)
    tokens, own = data[TOKENS], [3, 4, 5, 10, 11]
    assert actor.tokenizer.decode(tokens[0, own]) == "cd<|im_end|>h<|im_end|>"
    log_probs = actor.model(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])
    loss = safe.SFTLoss(actor, tokenizer_kwargs={"chat_template": template})
    close(loss(data.select("history")).loss_sft, -log_probs[:, [t - 1 for t in own]].mean(), 1e-5)


def test_conversations_in_which_the_template_finds_no_assistant_are_refused(rollout):
    questions = History.from_chats([[{"role": "user", "content": "ab"}]] * 2)
    with pytest.raises(ValueError, match="marks no token"):
        outputs(safe, "SFTLoss", rollout[0], TensorDict({("history", "full"): questions}, [2]))
