"""MASA's two shields on a stock FrozenLake, which it cannot read without some help."""

import contextlib
import io

import numpy as np
from masa.common.constraints.ltl_safety import LTLSafetyEnv
from masa.common.constraints.pctl import PCTLEnv
from masa.common.labelled_env import LabelledEnv
from masa.common.ltl import DFA, Atom
from masa.common.wrappers import ConstraintPersistentWrapper
from masa.deterministic_shield import PostposedLTLShield
from masa.prob_shield.prob_shield_wrapper_v1 import ProbShieldWrapperDisc


def labelled(env, holes):
    """Hand the lake's `P` over in MASA's sparse form, and label its holes."""
    lake = env.unwrapped
    successors, chances = {}, {}
    for state, by_action in lake.P.items():
        successors[state] = sorted({row[1] for rows in by_action.values() for row in rows})
        for action, rows in by_action.items():
            chances[state, action] = np.zeros(len(successors[state]))
            for chance, reached, _, _ in rows:
                chances[state, action][successors[state].index(reached)] += chance
    lake.has_transition_matrix, lake.has_successor_states_dict = False, True
    lake.get_successor_states_dict = lambda: (successors, chances)
    return LabelledEnv(env, lambda state: {"hole"} if state in holes else set())


def sure_shield(env):
    never_a_hole = DFA([0, 1], 0, [1])
    never_a_hole.add_edge(0, 1, Atom("hole"))
    return PostposedLTLShield(LTLSafetyEnv(env, dfa=never_a_hole, obs_type="discrete"))


def risk_shield(env, max_risk):
    monitored = PCTLEnv(env, lambda labels: float("hole" in labels), max_risk)
    monitored = ConstraintPersistentWrapper(monitored)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its progress
        return ProbShieldWrapperDisc(monitored, init_safety_bound=max_risk)
