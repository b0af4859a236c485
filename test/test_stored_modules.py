"""What was stored in format 1 gives the same numbers, and new pickles name no private module."""

import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from support import assert_same, build_sac, close, masked_actor, mlp, needs_new, reads, results


@pytest.fixture(scope="module")
def stored():
    found = torch.load(Path(__file__).parent / "stored" / "modules-format1.pt", weights_only=False)
    return found | {"data": TensorDict(found["data"], [8])}


@needs_new
@pytest.mark.parametrize("name", ["GAE", "TDLambda", "TD1", "TD0", "tokens"])
def test_a_pickled_loss_and_its_estimator(name, stored):
    loss, expected = stored["losses"][name]
    assert_same(results(loss, stored["data"]), expected, tol=1e-6)
    assert loss.fill == ("copy" if name == "tokens" else "zeros")
    assert_same(results(pickle.loads(pickle.dumps(loss)), stored["data"]), expected, tol=1e-6)


@needs_new
def test_a_pickled_actor_estimator_and_distribution(stored):
    data = stored["data"]
    close(stored["actor"][0].get_dist(data.copy()).probs, stored["actor"][1])
    close(stored["estimator"][0](data.clone())["advantage"], stored["estimator"][1])
    close(stored["distribution"][0].entropy(), stored["distribution"][1])


@needs_new
def test_a_state_dict(stored):
    loss, (state, expected) = build_sac(safe), stored["sac"]
    loss.load_state_dict(state, strict=True)
    assert_same(results(loss, stored["data"]), expected, tol=1e-6)


def test_classes_pickle_under_their_public_names():
    classes = [x for name in safe.__all__ if isinstance(x := getattr(safe, name), type)]
    loss = safe.ClipPPOLoss(masked_actor(safe), reads(mlp(1), "observation", "state_value"))
    loss.make_value_estimator(ValueEstimators.TD0)
    file = io.BytesIO()
    torch.save([classes, loss, safe.TokenPPOLoss()], file)
    assert set(re.findall(rb"torchrl_safe[\w.]*", file.getvalue())) == {b"torchrl_safe"}
