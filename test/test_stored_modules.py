"""What each release stored gives the same numbers, and new pickles name no private module."""

import io
import lzma
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import ValueEstimatorBase

import torchrl_safe as safe
from builders import continuous
from builders.continuous import NAMES, build
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_sac
from stored.cases import CASES
from support import assert_same, close, needs_new, results


@pytest.fixture(autouse=True)
def where_the_critics_class_was(monkeypatch):
    monkeypatch.setitem(sys.modules, "continuous", continuous)


@pytest.fixture(scope="module")
def stored():
    found = torch.load(Path(__file__).parent / "stored" / "modules-format1.pt", weights_only=False)
    return found | {"data": TensorDict(found["data"], [8])}


@needs_new
@pytest.mark.parametrize("name", ["GAE", "TDLambda", "TD1", "TD0", "tokens"])
def test_a_pickled_loss_and_its_estimator(name, stored):
    loss, expected = stored["losses"][name]
    assert_same(results(loss, stored["data"]), expected, tol=1e-6)
    assert loss.fill == ("copy" if name == "tokens" else None)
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


@needs_new
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_the_losses_of_a_later_release(release):
    cases = torch.load(Path(__file__).parent / f"stored/modules-{release}.pt", weights_only=False)
    for name, case in cases.items():
        losses = [pickle.loads(case["pickle"])] if "pickle" in case else []
        data = TensorDict(case["data"], [8])
        if name in NAMES:
            losses.append(build(safe, name))
            results(losses[-1], data)  # which registers the target entropy
        assert losses
        for loss in losses:
            loss.load_state_dict(case["state"], strict=True)
            assert_same(results(loss, data), case["results"], tol=1e-5)
    assert release == "0.2.0" or pickle.loads(cases["own"]["pickle"]).group == "agents"


@pytest.fixture(scope="module", params=["0.4.0", "0.5.0"])
def released(request):
    file = Path(__file__).parent / "stored" / f"modules-{request.param}.pkl.xz"
    return pickle.loads(lzma.decompress(file.read_bytes()))


@needs_new
@pytest.mark.parametrize("name", CASES)
def test_a_used_object_of_a_release(name, released):
    case, entry, found = CASES[name], released[name], []
    data = TensorDict(entry["data"], entry["shape"])
    if "pickle" in entry:
        found.append(pickle.loads(entry["pickle"]))
        found.append(pickle.loads(pickle.dumps(found[0])))
    if "state" in entry:
        torch.manual_seed(1)  # other weights and steps than the stored ones
        found.append(case.build())
        case.use(found[-1], case.data())  # which registers the target entropy
        found[-1].load_state_dict(entry["state"], strict=True)
    if isinstance(found[-1], ValueEstimatorBase):  # whose `state_dict` leaves the networks out
        for key in ("value_network", "actor_network"):
            if (network := getattr(found[0], key, None)) is not None:
                getattr(found[-1], key).load_state_dict(network.state_dict())
    assert entry["results"]
    for each in found:
        assert_same(case.use(each, data), entry["results"], tol=1e-5)


def test_classes_pickle_under_their_public_names():
    classes = [x for name in safe.__all__ if isinstance(x := getattr(safe, name), type)]
    loss = safe.ClipPPOLoss(masked_actor(safe), reads(mlp(1), "observation", "state_value"))
    loss.make_value_estimator(ValueEstimators.TD0)
    file = io.BytesIO()
    torch.save([classes, loss, safe.TokenPPOLoss()], file)
    assert set(re.findall(rb"torchrl_safe[\w.]*", file.getvalue())) == {b"torchrl_safe"}
