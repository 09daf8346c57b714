"""A call that is cut short may leave the state behind the plant, so nothing more is verified."""

import pytest

import shieldkit as sk
from tests.worlds import Fuel, forbid, shield_of


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "call",
    [
        lambda shield: shield.filter(0, 1, row=0),
        lambda shield: shield.filter_batch([0], [1], rows=[0]),
        lambda shield: shield.override(0, 1, row=0),
    ],
)
@pytest.mark.parametrize("stateful", [True, False])
def test_an_interrupted_commit_puts_a_state_in_doubt_until_a_reset(call, stateful, monkeypatch):
    shield = shield_of(Fuel() if stateful else forbid(2))
    with monkeypatch.context() as patch:
        patch.setattr(shield._gate.standing, "advance", interrupt)
        with pytest.raises(KeyboardInterrupt):
            call(shield)
    assert not shield.filter(0, 1, row=1).replaced
    if stateful:
        with pytest.raises(sk.ShieldError, match="the last call was interrupted"):
            shield.filter(0, 1, row=0)
        shield.reset([0])
    assert not shield.filter(0, 1, row=0).replaced


def test_so_does_an_interrupted_outcome():
    shield = shield_of(type("Interrupted", (Fuel,), {"observe": interrupt})())
    shield.filter(0, 1)
    with pytest.raises(KeyboardInterrupt):
        shield.observe(0, 0, False)
    with pytest.raises(sk.ShieldError, match="the last call was interrupted"):
        shield.filter(0, 1)
