"""The losses and estimators, which are given nothing but networks, keys and rates."""

from collections.abc import Callable
from dataclasses import dataclass

from torchrl.objectives import SoftUpdate

import torchrl_safe as safe
from pipelines import expected
from pipelines.networks import sac_with
from pipelines.ways import GAMMA, LMBDA


@dataclass(frozen=True)
class Reader:
    build: Callable  # from the networks, and the keys of the reward and the flags
    expected: Callable
    sums_along_time: bool = False
    mixes: bool = False  # a team's values into one, which goes with the team's reward and flags


def _estimator(kind, **rates):
    def build(networks, keys):
        estimator = kind(gamma=GAMMA, value_network=networks.critic(), **rates)
        estimator.set_keys(value=networks.key("state_value"), **keys)
        return estimator

    return build


def _ppo(networks, keys):
    loss, key = safe.ClipPPOLoss(networks.actor(), networks.critic()), networks.key
    loss.set_keys(
        action=key("action"),
        sample_log_prob=key("action_log_prob"),
        value=key("state_value"),
        **keys,
    )
    loss.make_value_estimator(gamma=GAMMA, lmbda=LMBDA)
    return loss


def _with_targets(loss, **keys):
    SoftUpdate(loss, tau=0.1)
    loss.set_keys(**keys)
    loss.make_value_estimator(gamma=GAMMA)
    return loss


def _dqn(networks, keys):
    loss = safe.DQNLoss(networks.q_network(), action_space="categorical")
    own = {name: networks.key(name) for name in ("action", "action_value")}
    return _with_targets(loss, value=networks.key("chosen_action_value"), **own, **keys)


def _sac(networks, keys):
    critics = [networks.head(name, "action_value") for name in ("q", "second_q")]
    own = {name: networks.key(name) for name in ("action", "action_value")}
    return _with_targets(sac_with(networks.actor(), critics), **own, **keys)


def _qmix(networks, keys):
    loss = safe.QMixerLoss(networks.q_network(), networks.mixer(), action_space="categorical")
    return _with_targets(loss, **keys)


READERS = {
    "gae": Reader(_estimator(safe.GAE, lmbda=LMBDA), expected.lambda_returns, True),
    "td0": Reader(_estimator(safe.TD0Estimator), expected.td0),
    "td_lambda": Reader(
        _estimator(safe.TDLambdaEstimator, lmbda=LMBDA), expected.lambda_returns, True
    ),
    "ppo": Reader(_ppo, expected.ppo, True),
    "dqn": Reader(_dqn, expected.dqn),
    "sac": Reader(_sac, expected.sac),
    "qmix": Reader(_qmix, expected.qmix, mixes=True),
}
