import contextlib
import gc
import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # the default spends a twentieth of the run rescanning torch's objects
# Deterministic algorithms need this, and cuBLAS reads it before the first test that asks for them.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# Stock's vectorised GAE is a convolution, which cuDNN would round to TF32's ten bits.
torch.backends.cudnn.allow_tf32 = False

OPTIONAL = {"gymnasium", "lbforaging", "matplotlib", "pettingzoo", "pygame", "scipy", "tensorboard"}
OPTIONAL |= {"benchmarl", "hydra", "tqdm", "transformers", "tyro", "vmas"}


@contextlib.contextmanager
def skipping_without_optional_packages():
    """An example or a benchmark imports them too, so no list at a test's head stays complete."""
    try:
        yield
    except Exception as error:
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
                pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_without_optional_packages():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_without_optional_packages():
        return (yield)


def pytest_addoption(parser):
    parser.addoption("--backend", default="aot_eager", help="torch.compile's; inductor is slow")
    parser.addoption("--skip-audits", action="store_true", help="end a test at its leak audit")


@pytest.fixture(autouse=True)
def skipping_audits(pytestconfig, monkeypatch):
    """An audit runs a loss some sixty times. A test puts its comparisons with stock first."""
    if pytestconfig.getoption("skip_audits"):
        find_leaks = "torchrl_safe.testing._audit.find_leaks"
        monkeypatch.setattr(find_leaks, lambda *_, **__: pytest.skip("--skip-audits"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Makes every new tensor and module on the device."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    with torch.device(request.param) as chosen:
        yield chosen


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
