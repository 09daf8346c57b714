import pytest

from shieldkit.export import recording
from shieldkit_plugins.constraints.lookahead.avoid import learning


@pytest.fixture(autouse=True)
def _short_self_tests(monkeypatch):
    """Python's searches would take most of the time. Exports that tests share keep them whole."""
    monkeypatch.setattr(recording, "DECISIONS", 8)


@pytest.fixture(autouse=True)
def _brief_lessons(monkeypatch):
    monkeypatch.setattr(learning, "_MOST_STATES", 12)
    monkeypatch.setattr(learning, "_GENERATIONS", 2)
