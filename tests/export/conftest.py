import pytest

from shieldkit.export import recording


@pytest.fixture(autouse=True)
def _short_self_tests(monkeypatch):
    """Python's searches would take most of the time. Exports that tests share keep them whole."""
    monkeypatch.setattr(recording, "DECISIONS", 8)
