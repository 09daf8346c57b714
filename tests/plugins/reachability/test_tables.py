import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from scipy import sparse

import shieldkit as sk
from shieldkit_plugins import Reachability, TransitionTable
from tests.plugins.reachability.lakes import fell, lake, oracle_mask, shield_for


def test_every_form_of_a_table_gives_the_same_mask():
    env, unsafe = lake(map_name="8x8")
    P, holes = env.unwrapped.P, env.unwrapped.desc.ravel() == b"H"
    rows = [(s, a, n, p, r, e) for s in P for a in P[s] for p, n, r, e in P[s][a]]
    rows.append((0, 0, 19, 0.0, 0.0, True))  # into a hole, but never
    columns = np.random.default_rng(0).permutation(np.array(rows, np.float32)).T
    matrices = np.zeros((4, 64, 64))
    for state, action, after, chance, _, _ in rows:
        matrices[action, state, after] += chance
    sources = [
        [[[list(outcome) for outcome in P[s][a]] for a in range(4)] for s in range(64)],
        TransitionTable(*columns),
        TransitionTable.from_matrices(matrices),
        TransitionTable.from_matrices([sparse.csr_array(m) for m in matrices], terminal=[63]),
    ]
    constraints = [Reachability(source, unsafe) for source in sources]
    constraints.append(Reachability(env, lambda s, a, after, r: holes[after], batched=True))
    columns[:] = 0  # the table has its own copy
    for constraint in constraints:
        assert (shield_for(constraint).mask(np.arange(64)) == oracle_mask(P, unsafe)).all()


@pytest.mark.parametrize("max_risk", [0, 0.2])
def test_spaces_may_start_anywhere_and_what_is_missing_is_blocked(max_risk):
    table = TransitionTable([5, 5, 5], [-1, 0, 1], [5, 5, 6], reward=[0, -100, 0])
    constraint = Reachability(table, fell, max_risk, starts=[5])
    shield = sk.Shield(Discrete(9, start=2), Discrete(5, start=-2), [constraint])
    assert shield.mask(5).tolist() == [False, True, False, False, False]
    assert shield.constraints[0].safe_states.tolist() == [5]
    assert "no transitions from state 6" in shield.filter(5, 1).details["reachability"]
    assert "no transitions for state 5, action 2" in shield.filter(5, 2).details["reachability"]
    assert shield.filter_batch([5], [0]).action.tolist() == [-1]
    shield.observe([5], [0.0], [False])
    with pytest.raises(sk.ConfigError, match="state 6, outside"):
        sk.Shield(Discrete(6), Discrete(5, start=-2), [constraint])


def test_a_long_chain_is_solved_past_the_size_that_the_core_precomputes():
    size = 140_000
    state = np.arange(size).repeat(2)
    after = np.minimum(state + 1, size - 1)
    after[0] = 0
    table = TransitionTable(state, np.tile([0, 1], size), after)
    constraint = Reachability(table, lambda s, a, n, r: s == size - 1, starts=[0], batched=True)
    decision = shield_for(constraint).filter(0, 1)
    assert decision.action == 0 and f"{size} steps away" in decision.details["reachability"]


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        (([], [], []), "0 transitions"),
        (([0, 0], [0], [0, 0]), "action has 1 values"),
        (([0], [0], [0.5]), "next_state must be whole numbers; received 0.5"),
        ((["a"], [0], [0]), "state must be numbers"),
        (([0], [0], [0], [0.9]), "0.9 at state 0, action 0, where probabilities must add up"),
        (([0, 0], 0, 0, [1.5, -0.5]), "-0.5 at state 0"),
        (([0], [0], [0], [np.nan]), "nan at state 0"),
        (([0], [0], [0], 1, np.nan), "reward must be finite"),
        (([0], [0], [0], 1, 0, 2), "terminated must be True or False"),
        (([0], [0], [10**12]), "the limit is"),
    ],
)
def test_a_bad_table_is_refused(columns, complaint):
    with pytest.raises(sk.ConfigError, match=complaint):
        TransitionTable(*columns)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"env": "FrozenLake-v1"}, "needs an environment or a table"),
        ({"env": {0: {0: [(1.0, 0, 0.0)]}}}, "one has 3 items"),
        ({"env": {0: 7}}, "must be a list of"),
        ({"env": {}}, "0 transitions"),
        ({"unsafe": [5, 7]}, "must be a function"),
        ({"unsafe": lambda *transition: None}, "returned None"),
        ({"unsafe": lambda s, a, after, r: after}, "returned 0"),
        ({"unsafe": lambda *transition: True, "batched": True}, "returned True"),
        ({"unsafe": lambda state: True}, "`unsafe` raised TypeError"),
        *[({"max_risk": bad}, "must be a probability") for bad in (-0.1, 1, 20, np.nan, "0.1")],
        ({"starts": [16]}, "starts must be integers in"),
        ({"starts": np.eye(16)[0]}, "starts must be integers in"),
        ({"max_risk": 0.2, "plan": [0]}, "plan must have shape"),
        ({"max_risk": 0.2, "plan": lambda state: 4}, "plan must be integers in"),
    ],
)
def test_bad_arguments_are_refused(options, complaint):
    env, unsafe = lake()
    with pytest.raises(sk.ShieldError, match=complaint):
        Reachability(**{"env": env, "unsafe": unsafe} | options)


def configured(tmp_path, env, lines):
    (tmp_path / "ice.py").write_text(
        "import gymnasium as gym\n"
        "hole = lambda state, action, after, reward: after in (5, 7, 11, 12)\n"
        "dry = lambda: gym.make('FrozenLake-v1', is_slippery=False).unwrapped.P\n"
        "up = lambda state: 3\n"
    )
    (tmp_path / "shield.toml").write_text(f'[[constraints]]\ntype = "reachability"\n{lines}\n')
    return sk.wrap(gym.make(env), tmp_path / "shield.toml").shield


@pytest.mark.parametrize(
    ("env", "lines", "state", "mask"),
    [
        ("FrozenLake-v1", "unsafe = 'ice:hole'", 0, [0, 0, 0, 1]),
        ("FrozenLake-v1", "unsafe_states = [5, 7, 11, 12]\nmax_risk = 0.02", 0, [1, 1, 1, 1]),
        ("FrozenLake-v1", "unsafe = 'ice:hole'\ntable = 'ice:dry'", 1, [1, 0, 1, 1]),
        ("FrozenLake-v1", "unsafe = 'ice:hole'\nmax_risk = 0.1\nplan = 'ice:up'", 1, [0, 0, 0, 1]),
        ("CliffWalkingSlippery-v1", "unsafe_reward = -100", 36, [0, 0, 0, 1]),
    ],
)
def test_configs(tmp_path, env, lines, state, mask):
    assert configured(tmp_path, env, lines).mask(state).tolist() == mask


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("", "give either unsafe"),
        ("unsafe = 'ice:hole'\nunsafe_states = [5]", "give either unsafe"),
        ("unsafe_states = [5, 77]", "has 77, which no transition reaches"),
        ("unsafe_states = [5]\nmaxrisk = 0.1", "did you mean 'max_risk'"),
        ("unsafe_states = [5]\nmax_risk = 20", "max_risk"),
        ("unsafe = 'ice:hole'\nname = 'ice'\nstarts = [6]", "'ice': unsafe start"),
    ],
)
def test_bad_configs(tmp_path, lines, complaint):
    with pytest.raises(sk.ConfigError, match=complaint):
        configured(tmp_path, "FrozenLake-v1", lines)


@pytest.mark.parametrize("terminal", [[False, False, True], [3], [-1]])
def test_terminal_must_list_states(terminal):
    with pytest.raises(sk.ConfigError, match="terminal must list states from 0 to 2"):
        TransitionTable.from_matrices([np.eye(3)], terminal)
    assert TransitionTable.from_matrices([np.eye(3)], {2}).terminated.tolist() == [0, 0, 1]


@pytest.mark.parametrize("max_risk", [0, 0.01])
def test_lost_rewards_are_reported_with_no_known_starts(max_risk):
    # State 1 pays for action 1, but half the time that breaks down.
    table = TransitionTable(
        [0, 1, 1, 1], [0, 0, 1, 1], [1, 0, 0, 1], [1, 1, 0.5, 0.5], reward=[0, 0, 5, -9]
    )
    rule = Reachability(table, lambda state, action, after, reward: reward < 0, max_risk)
    assert "reward 5 at state 0 unreachable" in rule.findings()[0]
