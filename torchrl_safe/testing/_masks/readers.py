"""What a loss or an estimator reads. Its settings tell, so nothing is run."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import nn
from torchrl.modules import QValueModule
from torchrl.objectives.value import ValueEstimatorBase

from ...masking._entries import Key, listed, path
from ...masking._options import BatchModule
from ...masking._reading import SHIFTED, VALID
from .._reach import networks_in


class Choice(NamedTuple):
    """The action that is chosen under a mask, and the sizes of its heads if it has several."""

    action: Key
    nvec: Any = None
    uses: Any = None
    is_subset: bool = False


class Readers:
    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        self.loss, self.name = loss, getattr(loss, "__name__", type(loss).__name__)
        self.is_ours = isinstance(loss, BatchModule)
        # Any other loss may read what it likes.
        self.is_known = self.is_ours or type(loss).__module__.startswith("torchrl.")
        self.keys = dict(getattr(getattr(loss, "tensor_keys", None), "__dict__", {}))
        self.validity = [path(key) for key in self._validity_keys(batch)]
        self.agent_keys = [path(key) for key in listed(getattr(loss, "agent_keys", None))]
        self.actions: list[Key] = []
        self.switches: list[Key] = []  # the masks of each MaskedDistribution
        self.choices: dict[Key, Choice] = {}
        networks = networks_in([loss] if isinstance(loss, nn.Module) else [])
        for network in networks:
            self._note_choice(network)
        self.is_greedy = any(isinstance(network, QValueModule) for network in networks)
        self.written = {path(key) for network in networks for key in network.out_keys}
        self.inputs = {path(key) for network in networks for key in network.in_keys} - self.written

    def key(self, name: str) -> Key:
        """The entry that `set_keys` calls `name`."""
        return path(self.keys.get(name) or name)

    def of(self, key: Key) -> str | None:
        """What reads the entry."""
        if key in self.choices:
            return "the policy"
        if key in self.validity or key in [self.key(name) for name in self.keys]:
            return self.name
        is_wrappers = key[0] == "masks" and self.is_known  # where a language model keeps its own
        return "a network" if is_wrappers or key in self.written or self.is_input(key) else None

    def needed(self) -> list[Key]:
        """The masks that the loss or its policy was told to read from the batch."""
        named = listed(getattr(self.loss, "loss_mask_key", None))
        keys = [*(path(key) for key in named if key != "auto"), *self.choices]
        return [key for key in keys if key not in self.written]

    def is_input(self, key: Key) -> bool:
        return any(key[: len(read)] == read for read in self.inputs)

    def groups(self) -> set[Key]:
        """Where the agents that it trains are. Another team's masks are for another loss."""
        named = {key[:1] for key in [*self.actions, self.key("reward")] if len(key) > 1}
        return named or {key[:1] for key in self.inputs if len(key) > 1}

    def bootstraps(self, batch: TensorDictBase) -> bool:
        """PPO does not if another estimator has written the advantage."""
        if isinstance(self.loss, ValueEstimatorBase):
            return True
        is_given = "advantage" in self.keys and self.key("advantage") in batch.keys(True)
        return bool(getattr(self.loss, "default_value_estimator", None)) and not is_given

    @property
    def estimator(self) -> Any:
        """None until a loss has one. Asking for its `value_estimator` would build it."""
        return getattr(self.loss, "_value_estimator", self.loss)

    def _validity_keys(self, batch: TensorDictBase) -> list[Any]:
        named = [self.keys[name] for name in ("mask", "valid") if self.keys.get(name)]
        if self.is_ours:
            return named + self.loss._mask_keys(batch)
        key = getattr(self.loss, "loss_mask_key", None) if self.is_known else None
        usual = [key for key in (VALID, SHIFTED) if key in batch.keys(True)]
        return named + (usual if key == "auto" else listed(key))

    def _note_choice(self, network: Any) -> None:
        if isinstance(network, QValueModule):
            self.actions.append(action := path(network.out_keys[0]))
            if network.action_mask_key is not None:
                self.choices[path(network.action_mask_key)] = Choice(action, network.var_nums)
        elif isinstance(network, ProbabilisticTensorDictModule):
            self.actions.append(action := path(network.dist_sample_keys[0]))
            kind, options = network.distribution_class, network.distribution_kwargs
            options = getattr(kind, "keywords", {}) | options  # of a functools.partial
            mask = dict(zip(network.dist_keys, network.in_keys, strict=True)).get("mask")
            if mask is not None and "MaskedDistribution" in repr(kind):
                self.switches.append(path(mask))
            elif mask is not None:
                heads = options.get("nvec"), options.get("uses"), "k" in options
                self.choices[path(mask)] = Choice(action, *heads)
