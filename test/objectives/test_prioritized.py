"""Prioritised replay of padded rows, through TorchRL's own segment trees."""

import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

from builders.batches import q_batch
from builders.q_learning import build_dqn
from support import MASK, NAN, close, results, twins

pytest.importorskip(
    "torchrl._torchrl", reason="the segment trees need TorchRL's extension", exc_type=ImportError
)
LENGTHS = torch.tensor([5, 2, 1, 5])


def filled_buffer(reduction):
    data = q_batch((4, 5)).set(MASK, torch.arange(5) < LENGTHS[:, None])
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        data[key][~data[MASK]] = NAN
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=LazyTensorStorage(4), reduction=reduction
    )
    buffer.extend(data)
    return buffer, data


def learn_priorities(buffer, loss):
    loss(batch := buffer.sample(64))
    assert len(batch["index"].unique()) == 4
    buffer.update_tensordict_priority(batch)


def test_rows_are_drawn_and_weighed_by_the_steps_that_count():
    (buffer, data), (ours, theirs) = filled_buffer("max"), twins(build_dqn)
    learn_priorities(buffer, ours)

    rows = [row[row[MASK]] for row in data]
    for row in rows:
        theirs(row)
    priority = torch.stack([row["td_error"].max() for row in rows]).detach()
    batch = buffer.sample(4000)
    index = batch["index"][:, 0]
    close(index.bincount() / 4000, priority / priority.sum(), 0.03)
    close(batch["priority_weight"][:, 0], (priority.min() / priority)[index], 1e-5)

    batch = batch[:16]
    found, expected = results(ours, batch), results(theirs, batch[batch[MASK]].exclude(MASK))
    for key, x in expected.items():
        close(found[key], x, 1e-5)


@pytest.mark.parametrize("reduction", ["min", "median"])
def test_the_reductions_that_the_manual_warns_of_starve_padded_rows(reduction):
    buffer, _ = filled_buffer(reduction)
    learn_priorities(buffer, twins(build_dqn)[0])
    assert buffer.sample(1000)["index"].unique().tolist() == [0, 3]
