"""The rows of the conformance table: every covered loss and estimator, with a batch for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules.distributions import LLMMaskedCategorical

import support
import torchrl_safe as safe
from builders import batches, continuous, networks, offline, q_learning
from builders.networks import masked_actor, reads
from support import ACTIONS, FEATURES, VERSION, stock

AGENTS, TOKENS = 3, 6
STATIC, EVERY = ("zeros", "copy"), ("zeros", "copy", "skip")


@dataclass
class Row:
    build: Callable  # (library, **options)
    data: Callable  # (shape)
    fills: tuple = EVERY
    since: int = 11
    is_foreign: bool = False  # it runs TorchRL's code
    has_returns: bool = False
    no_stock: str = ""  # why it is compared with itself on the valid rows
    pooled: dict = field(default_factory=dict)  # the options under which the ranks matter
    refuses_group: bool = False
    exempt: dict = field(default_factory=dict)  # for a column that does not apply, why


NO_TARGET = dict.fromkeys(["steps_to_next_obs", "terminal_nan"], "it does not bootstrap")
ONE_NETWORK = {"shared_encoder": "it has one network"}
NO_KEYWORDS = {"stocks_keyword_call": "TorchRL's class takes this batch as a tensordict alone"}
NEEDS_A_ROW = {"no_rows": "TorchRL's own code, which it runs, fails on a batch of size 0"}


def critic():
    return reads(networks.mlp(1), "observation", "state_value")


def on_policy(shape, agents=()):
    data = batches.batch(masked_actor(safe), (*shape, *agents))
    data = data.exclude("advantage", "value_target", "state_value")
    data.batch_size = data["next"].batch_size = shape
    for key in ("done", "terminated") if agents else ():  # which the team shares
        data["next", key] = data["next", key][..., :1, :].expand_as(data["next", key]).clone()
    return data


def actor_critic(name, library, **options):
    loss = getattr(library, name)(masked_actor(library), critic(), **options)
    loss.make_value_estimator(gamma=0.9)
    return loss


def estimator(name, library, **options):
    if name in ("GAE", "MultiAgentGAE", "TDLambdaEstimator"):
        options["lmbda"] = 0.8
    if name == "VTrace":
        options["actor_network"] = masked_actor(library)
    return getattr(library, name)(gamma=0.9, value_network=critic(), **options)


class Speaker(TensorDictModule):
    """A language model, in the three forms that the token-level losses ask of one."""

    def __init__(self):
        super().__init__(networks.mlp(ACTIONS), [("history", "full")], ["logits"])

    def forward(self, data):
        return data.set(
            ("log_probs", "full"), super().forward(data)["logits"].log_softmax(-1)[..., 0]
        )

    def get_dist(self, data, **_):
        return LLMMaskedCategorical(
            self(data.copy())["logits"], data["masks", "all_attention_mask"]
        )


def token_loss(name, _, **options):
    if name != "TokenPPOLoss":
        options |= {"tokenizer": object()} if name == "SFTLoss" else {}
        return getattr(safe, name)(Speaker(), **options)
    actor = reads(networks.mlp(ACTIONS), ("history", "full"), "logits")
    loss = safe.TokenPPOLoss(actor, entropy_coeff=0.1, **options)
    names = {"tokens": ("tokens", "full"), "old_log_prob": ("log_probs", "full")}
    loss.set_keys(mask=("masks", "all_assistant_mask"), **names)
    return loss


def completions(shape):
    size = (*shape, TOKENS)
    entries = {
        ("tokens", "full"): torch.randint(ACTIONS, size),
        "advantage": torch.randn(*shape, 1, 1),
    }
    entries |= {("log_probs", "full"): -1 - torch.rand(size)}
    entries |= {("history", "full"): torch.randn(*size, FEATURES)}
    every = torch.ones(size, dtype=torch.bool)
    entries |= {("masks", f"all_{kind}_mask"): every.clone() for kind in ("attention", "assistant")}
    return TensorDict(entries, shape)


def drop_in(name):
    static_since = {"SACLoss": 11, "TD3Loss": 11, "DDPGLoss": 11, "CQLLoss": 15, "IQLLoss": 15}
    has_statistic = name in ("CrossQLoss", "TD3BCLoss")
    is_static = not has_statistic and static_since.get(name, 14) <= VERSION
    draws_anew = name == "ReinforceLoss" and support.DRAWS_ANEW
    exempt = {"GAILLoss": NO_TARGET | ONE_NETWORK, "TD3Loss": {}, "TD3BCLoss": {}}
    exempt["RNDLoss"] = exempt["GAILLoss"] | NO_KEYWORDS
    return Row(
        lambda library, **options: continuous.build(library, name, **options),
        continuous.transitions,
        EVERY if is_static else ("skip",),
        since=14 if name in ("TQCLoss", "RNDLoss") else 11,
        is_foreign=True,
        has_returns=name == "ReinforceLoss",
        no_stock="this TorchRL scores another action than the stored one" * draws_anew,
        pooled={"update_fraction": 1.0} if name == "RNDLoss" else {},
        refuses_group=has_statistic,
        exempt=exempt.get(name, NEEDS_A_ROW),
    )


def logged(kind, **facts):
    def build(library, **options):
        loss = offline.build(library, kind, one_hot=kind == "bc", **options)
        return offline.on_the_host(loss) if (kind, library) == ("c51", stock) else loss

    legal = 1 if kind == "cql" else 0.6  # TorchRL's `pred_value` is -inf once an action is illegal
    return Row(build, lambda shape: offline.transitions(kind, kind == "bc", shape, legal), **facts)


team = partial(on_policy, agents=(AGENTS,))
ROWS = {name: drop_in(name) for name in [*continuous.NAMES[:10], "TQCLoss", "RNDLoss"]}
for name in ("PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss"):
    normalised = {} if name == "A2CLoss" else {"normalize_advantage": True}
    ROWS[name] = Row(partial(actor_critic, name), on_policy, has_returns=True, pooled=normalised)
for name in ("MAPPOLoss", "IPPOLoss"):
    ROWS[name] = Row(
        partial(actor_critic, name), team, since=13, has_returns=True, exempt=NO_KEYWORDS
    )
ROWS["DiscreteSACLoss"] = Row(q_learning.build_sac, batches.q_batch)
ROWS["DQNLoss"] = Row(q_learning.build_dqn, batches.q_batch, exempt=ONE_NETWORK)
ROWS["QMixerLoss"] = Row(q_learning.build_qmix, batches.team_q_batch, exempt=ONE_NETWORK)
ROWS["DiscreteIQLLoss"] = logged("iql")
ROWS["DiscreteCQLLoss"] = logged("cql", exempt=ONE_NETWORK)
ROWS["DistributionalDQNLoss"] = logged("c51", exempt=ONE_NETWORK | NO_KEYWORDS)
ROWS["BCLoss"] = logged(
    "bc", since=13, fills=EVERY if VERSION >= 14 else ("skip",), exempt=NO_TARGET | ONE_NETWORK
)
for name, option in {
    "GAE": "average_gae",
    "MultiAgentGAE": "average_gae",
    "TD0Estimator": "average_rewards",
    "TD1Estimator": "average_rewards",
    "TDLambdaEstimator": "average_rewards",
    "VTrace": "average_adv",
}.items():
    ROWS[name] = Row(
        partial(estimator, name),
        team if name == "MultiAgentGAE" else on_policy,
        since=13 if name == "MultiAgentGAE" else 11,
        has_returns=True,
        no_stock="TorchRL weighs a new action; test_vtrace.py has the formula" * (name == "VTrace"),
        pooled={option: True},
        exempt={"shared_encoder": "it trains nothing"} | (NO_KEYWORDS if "Multi" in name else {}),
    )
for name in ("TokenPPOLoss", "GRPOLoss", "DAPO", "SFTLoss"):
    ROWS[name] = Row(
        partial(token_loss, name),
        completions,
        STATIC,
        no_stock="objectives/llm compares it with TorchRL and the formulas, on real wrappers",
        exempt=NO_TARGET | ONE_NETWORK | ({} if name == "TokenPPOLoss" else NO_KEYWORDS),
    )


class OnTheObservation(nn.Module):
    """Runs `layer` on the features that come before the action's."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return torch.cat([self.layer(x[..., :FEATURES]), x[..., FEATURES:]], -1)


def with_one_encoder(monkeypatch):
    """From now on, every network begins with the same layer."""
    encoder, plain = OnTheObservation(nn.Linear(FEATURES, FEATURES)), networks.mlp
    for home in (networks, q_learning, continuous, offline):
        monkeypatch.setattr(home, "mlp", lambda *sizes: plain(*sizes).insert(0, encoder))


def is_covered(kind):
    bases = stock.LossModule, stock.ValueEstimatorBase
    return isinstance(kind, type) and issubclass(kind, bases)
