"""What a loss or an estimator reads. Its settings tell, so nothing is run."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn
from torchrl.modules import QValueModule
from torchrl.objectives.multiagent import QMixerLoss
from torchrl.objectives.value import TD0Estimator, ValueEstimatorBase

from ...masking._entries import Key, listed, path
from ...masking._options import BatchModule, _estimator_of, _sums_over_time
from ...masking._reading import Reading, mask_keys
from .._reach import networks_in


class Choice(NamedTuple):
    """The action that is chosen under a mask, and the sizes of its heads if it has several."""

    action: Key
    nvec: Any = None
    uses: Any = None
    is_subset: bool = False

    def sizes(self, mask: Tensor) -> list[int]:
        return [mask.shape[-1]] if self.nvec is None else [int(n) for n in self.nvec]


class Readers:
    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        self.loss, self.name = loss, getattr(loss, "__name__", type(loss).__name__)
        self.is_ours = isinstance(loss, BatchModule)
        self.has_mixer = isinstance(loss, QMixerLoss)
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

    def named(self) -> list[Key]:
        """The entries that its settings name."""
        return [*self.validity, *(path(x) for key in self.keys.values() for x in listed(key))]

    def needed(self, batch: TensorDictBase) -> list[Key]:
        """The masks and flags that the loss or its policy was told to read from the batch."""
        keys = [*self.validity, *self.choices]
        keys += [("next", *self.key("done"))] if self.bootstraps(batch) else []
        return [key for key in dict.fromkeys(keys) if key not in self.written]

    def read(self, batch: TensorDictBase) -> Reading:
        if self.is_ours:
            return BatchModule._reading(self.loss, batch)  # a subclass may note that it met a mask
        keys = getattr(self.loss, "tensor_keys", None)
        return Reading.of(batch, self.validity, keys, named=self.validity)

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

    def follows_time(self, batch: TensorDictBase) -> bool:
        """Whether a return or a recurrent state may run from one row into the following one."""
        estimator = _estimator_of(self.loss)
        sums = _sums_over_time(estimator) and not isinstance(estimator, TD0Estimator)
        return not self.is_known or ("is_init",) in self.inputs or (self.bootstraps(batch) and sums)

    def _validity_keys(self, batch: TensorDictBase) -> list[Any]:
        named = [self.keys[name] for name in ("mask", "valid") if self.keys.get(name)]
        if self.is_ours:
            return named + BatchModule._mask_keys(self.loss, batch)
        key = getattr(self.loss, "loss_mask_key", None) if self.is_known else None
        return named + (mask_keys(batch, key, None) if key == "auto" else listed(key))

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
