"""Settings that every test shares."""

import sys

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "kancil",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("kancil")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: worth repeating per instruction set and oneDNN")
    config.addinivalue_line("markers", "large: gigabytes or minutes; runs only when -m names it")


def pytest_collection_modifyitems(config, items):
    if "large" not in config.option.markexpr:
        large = [item for item in items if item.get_closest_marker("large")]
        config.hook.pytest_deselected(items=large)
        items[:] = [item for item in items if item not in large]


@pytest.fixture(autouse=True)
def _restore_training_flag():
    """`Model.train()` sets a global flag, which must not reach the next test."""
    before = getattr(sys.modules.get("kancil.autograd"), "training", False)
    yield
    if "kancil.autograd" in sys.modules:
        sys.modules["kancil.autograd"].training = before


@pytest.fixture
def training(monkeypatch):
    """Runs the test's ops in training mode."""
    monkeypatch.setattr("kancil.autograd.training", True)
