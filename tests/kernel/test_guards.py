"""Guards that the reference shield does not reach."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit_plugins import Halfspaces
from tests.worlds import Fuel, forbid, records, shield_of

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")

BOX = spaces.Box(-2, 2, (1,))


def test_a_fallback_that_runs_out_does_not_lend_one_rows_action_to_the_others():
    answers = iter([2])
    shield = shield_of(forbid(0, 1, 2), fallback=lambda observation: next(answers))
    with pytest.raises(sk.NoSafeAction, match="the fallback raised StopIteration"):
        shield.filter_batch([0, 1, 2], [0, 0, 0])


def test_what_a_masked_array_hides_is_not_judged():
    hidden = np.ma.masked_array([1.0], mask=True)
    with pytest.raises(sk.NotANumber, match="NaN in the observation"):
        sk.Shield(BOX, BOX, []).filter(hidden, [0.0])
    with pytest.raises(sk.ComponentError, match="masked values"):
        sk.Shield(BOX, BOX, [Halfspaces(lambda obs: ([[1.0]], hidden))]).filter([0], [0.0])


def test_the_rows_of_a_batch_may_hear_of_their_outcomes_one_by_one():
    shield = shield_of(Fuel(2), actions=10)
    shield.filter_batch([0, 0, 0], [1, 1, 1], rows=[3, 5, 7])
    shield.reset([7])
    for row in (5, 3, 7):
        shield.observe(0, row, False, row=row)
    assert shield.mask([0, 0, 0], rows=[3, 5, 7]).sum(axis=1).tolist() == [5, 7, 3]


def test_what_followed_a_step_has_its_number_even_after_a_refusal(tmp_path):
    log = tmp_path / "log.jsonl"
    shield = shield_of(sk.allow(lambda obs, action: obs == 0), audit=sk.Audit(log, every_step=True))
    for _ in range(2):
        shield.filter(0, 0)
        with pytest.raises(sk.NoSafeAction):
            shield.filter(1, 0)
        shield.report_violation({})
    numbers = [[r["decision"] for r in records(log, event)] for event in ("step", "violation")]
    assert numbers == [[0, 2], [0, 2]]


@pytest.mark.parametrize(
    "call",
    [
        lambda shield: shield.observe(0, 0, False, row=[1]),
        lambda shield: shield.filter(0, 0, mask=[]),
        lambda shield: shield.report_violation({}, row=-1),
    ],
)
def test_a_callers_slip_is_named(call):
    with pytest.raises(sk.InvalidInput):
        call(shield_of(Fuel()))


def test_a_dict_with_no_keys_cannot_form_a_batch():
    with pytest.raises(sk.InvalidInput, match="has no parts"):
        shield_of(states=spaces.Dict()).filter_batch({}, [1, 0])


class Late(gym.Wrapper):
    last = 0

    def step(self, action):
        action, self.last = self.last, action
        return self.env.step(action)


def test_a_step_that_cannot_be_watched_in_a_worker_must_be_named():
    envs = gym.vector.AsyncVectorEnv([lambda: Late(gym.make("CliffWalking-v1"))])
    try:
        with pytest.raises(sk.UnsafeSetup, match="Late has a `step` that cannot be watched"):
            sk.wrap(envs, [forbid(1)])
        assert sk.wrap(envs, [forbid(1)], allow_wrappers=["Late"]).num_envs == 1
    finally:
        envs.close()


def test_a_constraint_that_reads_the_environment_is_told_its_row_and_the_call():
    lent = []

    class Reading(sk.Constraint):
        name, reads_environment = "reading", True

        def initial_state(self):
            return [7.0]

        def cost(self, observations, actions):
            lent.append(self.state.tolist())
            return np.zeros(len(actions))

        def commit(self, observations, actions):
            return self.state

    shield = shield_of(Reading())
    shield.filter(0, 0, row=3)
    shield.filter_batch([0, 0], [0, 0], rows=[5, 3])
    first, second = lent[0][0][1], lent[1][0][1]
    assert lent == [[[7, first, 3]], [[7, second, 5], [7, second, 3]]] and first != second
