import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from tests.worlds import Fuel, forbid, records, shield_of


def test_a_safe_proposal_passes():
    decision = shield_of(forbid(1)).filter(0, np.int64(2))
    assert (decision.action, decision.status, decision.reasons) == (2, sk.Status.PASSED, ())


def test_a_block_lists_every_constraint_that_objects():
    size = sk.limit(lambda obs, action: action, at_most=0.5, name="size")
    decision = shield_of(forbid(2), forbid(1, name="other"), size).filter(0, 2)
    assert (decision.action, decision.status, decision.proposal) == (0, sk.Status.CORRECTED, 2)
    assert decision.reasons == (("forbid", 1.0), ("size", 1.5))
    assert decision.costs == {"forbid": 1.0, "other": 0.0, "size": 1.5}


@pytest.mark.parametrize("static", [False, True])
def test_mask_index_is_counted_from_start(static):
    space = spaces.Discrete(3, start=-1)
    rule = sk.allow(lambda obs, action: action != obs, static=static)
    shield = shield_of(rule, states=spaces.Discrete(4, start=-2), actions=space)
    assert shield.mask(-1).tolist() == [False, True, True]
    assert shield.mask([1, 0]).tolist() == [[True, True, False], [True, False, True]]
    assert shield.filter(0, 0, values=[2, 9, 1]).action == -1
    assert shield.filter_batch([1, 1], [1, -1], values=[[0, 1, 2]] * 2).action.tolist() == [0, -1]


def test_a_forbidden_pair_is_enforced_jointly():
    rule = sk.allow(lambda obs, action: action.tolist() != [1, 0])
    shield = shield_of(rule, actions=spaces.MultiDiscrete([3, 2]))
    assert shield.mask(0).tolist() == [[True, True], [False, True], [True, True]]
    assert shield.filter(0, [1, 1]).status == sk.Status.PASSED
    replacements = {tuple(shield.filter(0, [1, 0]).action) for _ in range(60)}
    assert replacements == {(0, 0), (2, 0), (1, 1)}  # each changes one axis only


def test_multi_discrete_values_are_joint_or_per_axis():
    space = spaces.MultiDiscrete([3, 2], start=[5, -1])
    shield = shield_of(sk.allow(lambda obs, action: action[0] != 6), actions=space)
    assert shield.filter(0, [6, 0], values=[[0, 0], [9, 9], [3, 1]]).action.tolist() == [7, -1]
    assert shield.filter(0, [6, 0], values=[2, 9, 1, 0, 4]).action.tolist() == [5, 0]


def test_multi_binary_keeps_its_dtype_and_shape():
    space = spaces.MultiBinary([2, 2])
    shield = shield_of(sk.limit(lambda obs, action: action.sum(), at_most=2), actions=space)
    action = shield.filter(0, np.array([[1.0, 1.0], [1.0, 0.0]], np.float32)).action
    assert action in space and action.dtype == space.dtype
    assert action.sum() == 2 and action[1, 1] == 0
    assert shield.mask(0).sum() == 1 + 4 + 6


def test_too_many_joint_actions_are_refused_at_once():
    with pytest.raises(sk.ConfigError, match="the limit is 1,048,576"):
        shield_of(actions=spaces.MultiBinary(200))


OBSERVATION_SPACES = [
    spaces.Box(0, 255, (4, 4, 3), np.uint8),
    spaces.Box(-1, 1, ()),
    spaces.MultiDiscrete([2, 3]),
    spaces.Text(5),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    spaces.Tuple([spaces.Discrete(3), spaces.Dict({"a": spaces.MultiBinary(2)})]),
    spaces.Dict({"mission": spaces.Text(9), "view": spaces.Box(0, 1, (2,))}),
]


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=lambda space: type(space).__name__)
def test_any_observation_space_works_singly_and_in_batches(space, tmp_path):
    from gymnasium.vector.utils import concatenate, create_empty_array

    space.seed(0)
    seen = []
    rule = sk.allow(lambda obs, action: seen.append(obs) or action != 1)
    shield = shield_of(rule, states=space, audit=tmp_path / "log.jsonl")
    samples = [space.sample() for _ in range(3)]
    batch = concatenate(space, samples, create_empty_array(space, 3))
    assert shield.filter(samples[0], 1).status == sk.Status.CORRECTED
    assert shield.filter_batch(batch, [0, 1, 2]).status.tolist() == [0, 1, 0]
    assert shield.mask(samples[0]).shape == (3,) and shield.mask(batch).shape == (3, 3)
    assert all(
        np.asarray(o, space.dtype) in space if space.shape == () else o in space for o in seen
    )
    assert len(records(tmp_path / "log.jsonl")) == 2


def test_a_batch_decides_as_its_rows_do_alone():
    rule = sk.allow(lambda obs, action: (obs + action) % 3 != 0)
    together, alone = shield_of(rule, actions=6), shield_of(rule, actions=6)
    generator = np.random.default_rng(0)
    for _ in range(20):
        observations, proposals = generator.integers(5, size=9), generator.integers(6, size=9)
        decisions = together.filter_batch(observations, proposals)
        singles = [alone.filter(observations[i], proposals[i], row=i) for i in range(9)]
        assert decisions.action.tolist() == [decision.action for decision in singles]
        assert decisions.reasons == [decision.reasons for decision in singles]
    assert together.stats.as_dict() == alone.stats.as_dict()
    assert 0 < together.stats.interventions < 180


def test_an_empty_batch_is_no_decision():
    shield = shield_of(forbid(1))
    assert len(shield.filter_batch(np.zeros(0, int), np.zeros(0, int))) == 0
    assert shield.stats.decisions == 0


def test_stats_count_by_status_and_by_constraint():
    stuck = sk.allow(lambda obs, action: obs != 4, name="stuck")
    shield = shield_of(forbid(1), stuck, fallback=0)
    shield.filter(0, 0)
    shield.filter_batch([0, 4, 4], [1, 1, 0])
    assert list(shield.stats.by_status.values()) == [1, 1, 2, 0, 0]
    assert shield.stats.by_constraint == {"forbid": 2, "stuck": 2}
    assert shield.stats.intervention_rate == 0.75


def test_a_trial_changes_nothing(tmp_path):
    log = tmp_path / "log.jsonl"
    shield = shield_of(Fuel(), forbid(1), actions=4, audit=log)
    trials = [shield.filter(0, 1, commit=False).action for _ in range(10)]
    shield.filter_batch([0, 0], [3, 3], commit=False)
    assert shield.stats.decisions == 0 and records(log) == []
    assert shield.mask(0).tolist() == [True, False, True, True]
    assert set(trials) == {shield.filter(0, 1).action}


def test_the_draw_is_even_and_follows_the_seed():
    def drawn(seed):
        shield = shield_of(forbid(1), actions=4, seed=seed)
        return [shield.filter(0, 1).action for _ in range(900)]

    assert drawn(0) == drawn(0) != drawn(1)
    assert np.bincount(drawn(0)) == pytest.approx([300, 0, 300, 300], abs=45)


def test_a_seeded_reset_also_seeds_rows_that_come_later():
    shield, runs = shield_of(forbid(0), actions=9), []
    for _ in range(2):
        shield.reset(seed=5)
        runs.append(shield.filter_batch([0] * 6, [0] * 6).action.tolist())
    assert runs[0] == runs[1]


def test_shadow_mode_executes_the_proposal_and_says_what_it_would_do(tmp_path):
    log = tmp_path / "log.jsonl"
    only_zero = sk.allow(lambda obs, action: obs != 4 and action == 0)
    shield = shield_of(only_zero, shadow=True, audit=log)
    one = shield.filter(0, 2)
    assert (one.action, one.status, one.would_execute) == (2, sk.Status.CORRECTED, 0)
    many = shield.filter_batch([0, 4, 0], [1, 2, 0])
    assert many.action.tolist() == [1, 2, 0] and many.status.tolist() == [1, 3, 0]
    logged = [(r["status"], r["executed"], r["would_execute"]) for r in records(log)]
    assert logged == [("corrected", 2, 0), ("corrected", 1, 0), ("refused", 2, None)]
    with pytest.raises(sk.InvalidInput):
        shield.filter(0, 7)


def test_guard_shields_a_controller_and_resets_it():
    class Controller:
        resets = 0

        def __call__(self, observation):
            return 2

        def reset(self):
            self.resets += 1

    controller = Controller()
    safe = shield_of(Fuel(4)).guard(controller)
    assert [safe(0), safe(1), safe(2)] == [2, 2, 0]
    safe.reset()
    assert safe(0) == 2 and controller.resets == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_used_shield_goes_on_alike(clone):
    shield = shield_of(Fuel(40), sk.allow(lambda obs, action: shield and action != 1), actions=4)
    for _ in range(5):
        shield.filter(0, 1)
    twin = clone(shield)
    assert [twin.filter(0, 1).action for _ in range(30)] == [
        shield.filter(0, 1).action for _ in range(30)
    ]


@pytest.mark.parametrize(
    ("constraints", "options", "message"),
    [
        ([lambda obs, action: True], {}, "wrap a function in sk.allow"),
        ([forbid(1), forbid(2)], {}, "name 'forbid' is taken"),
        ([], {"projector": "maskin"}, "did you mean 'masking'"),
        ([], {"projector": "lagrangian"}, "needs Box actions"),
        ([], {"shadow": "no"}, "shadow must be True or False"),
        ([], {"actions": spaces.Text(3)}, "action space must be"),
    ],
)
def test_a_shield_that_cannot_work_is_refused(constraints, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        shield_of(*constraints, **options)


def test_wrapping_with_a_rule_loads_nothing_heavy():
    program = """
import sys, gymnasium as gym, shieldkit as sk
env = sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(lambda obs, action: action != 1)])
env.reset()
env.step(1)
print([name for name in ("torch", "numba", "pydantic", "structlog") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")
