"""One fixed point over a table, the rules beside it and other `Reachability`s."""

import pickle
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit import audit
from shieldkit.rollout import rollout
from shieldkit_plugins import BackupRollout, Reachability, TransitionTable
from shieldkit_plugins.constraints.reachability import product
from tests.plugins.reachability.lakes import TableEnv, fell, random_world, shield_for

NAMES = {"observation_names": ["cell"], "action_names": ["move"]}


class Uses(sk.Constraint):
    """An action may be taken so many times in an episode."""

    name = "uses"

    def __init__(self, action, times):
        self.action, self.times = action, times

    def initial_state(self):
        return self.times

    def cost(self, observations, actions):
        return np.where(actions == self.action, 1 - self.state, 0)

    def commit(self, observations, actions):
        return self.state - (actions == self.action)


# Each rule beside its meaning: a verdict on the episode's last three steps, this one included, and
# on how often action 2 was taken before it.
RULES = [
    (Uses(2, 1), lambda steps, uses: steps[-1][1] != 2 or uses < 1),
    (sk.rule("count(move == 0, 3) <= 2"), lambda steps, _: sum(a == 0 for _, a in steps) <= 2),
    (sk.rule("total(move, 2) <= 3"), lambda steps, _: sum(a for _, a in steps[-2:]) <= 3),
    (
        sk.rule("not held(move == 1, 2)", when="move == 1"),
        lambda steps, _: [a for _, a in steps] != [1, 1, 1],
    ),
    (
        sk.rule("move != 1", when="prev(cell) > cell"),
        lambda steps, _: steps[-1][1] != 1 or steps[-2:][0][0] <= steps[-1][0],
    ),
    (sk.rule("cell + move != banned"), lambda steps, _: sum(steps[-1]) != 6),
]


def wet(state, action, after, reward):
    return reward == 5 or (after == 4 and action == 1)


def moved_on(memory, state, action):
    steps, uses = memory
    return (*steps, (state, action))[-2:], min(uses + (action == 2), 1)


def oracle(P, dangers, meanings):
    """Return the mask of every state and history, by striking out actions sweep after sweep."""
    nodes, options = [(state, ((), 0)) for state in P], {}
    for node in nodes:  # which grows
        if node not in options:
            state, memory = node
            options[node] = {}
            for action, outcomes in P[state].items():
                later = [
                    (t, moved_on(memory, state, action)) for _, t, _, end in outcomes if not end
                ]
                nodes += later
                harm = any(f(state, action, t, r) for f in dangers for _, t, r, _ in outcomes)
                steps = (*memory[0], (state, action))
                if not harm and all(meaning(steps, memory[1]) for meaning in meanings):
                    options[node][action] = later
    while doomed := [
        (node, action)
        for node, actions in options.items()
        for action, later in actions.items()
        if not all(options[one] for one in later)
    ]:
        for node, action in doomed:
            del options[node][action]
    return {node: [action in kept for action in P[node[0]]] for node, kept in options.items()}


def mild_world(seed, **options):
    """Return a random world in which less is lost from the start."""
    P, rng = random_world(seed, **options), np.random.default_rng(seed)
    for state in list(P)[1:]:
        for action, outcomes in P[state].items():
            P[state][action] = [(p, t, r * (rng.random() < 0.6), end) for p, t, r, end in outcomes]
    return P


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sets(st.integers(0, 5), min_size=1, max_size=3), st.booleans())
def test_masks_equal_the_oracle_even_after_actions_that_were_not_verified(seed, chosen, two):
    P, rng = mild_world(seed), np.random.default_rng(seed)
    rules, meanings = zip(*(RULES[at] for at in sorted(chosen)), strict=True)
    expected = oracle(P, [fell, wet][: 1 + two], meanings)

    def build():
        peers = [Reachability(P, wet, name="dry")] if two else []
        options = {"parameters": {"banned": 6}, "shadow": True, **NAMES}
        return shield_for(Reachability(P, fell), *rules, *peers, **options)

    if not any(any(expected[state, ((), 0)]) for state in P):
        with pytest.raises(sk.UnsafeSetup, match="no state can meet"):
            build()
        return
    shield = build()
    for state in P:
        shield.reset()
        memory, ended = ((), 0), False
        for _ in range(8):
            mask = shield.mask(state)
            assert mask.tolist() == expected[state, memory]
            obeys = mask.any() and rng.random() < 0.85
            action = int(rng.choice(np.flatnonzero(mask) if obeys else 3))
            shield.filter(state, action)
            memory = moved_on(memory, state, action)
            _, state, _, ended = P[state][action][rng.integers(len(P[state][action]))]
            if ended:
                break


def worst_risk(P, shield, path=()):
    """Return the most that any policy can risk. It fails on a dead end, or on getting wet."""
    shield.reset()
    for state, action in zip((0, *path[1::2]), path[::2], strict=False):
        assert shield.filter(state, action).status == sk.Status.PASSED
    state = path[-1] if path else 0
    risks = [1.0] * (not shield.mask(state).any())
    for action in np.flatnonzero(shield.mask(state)).tolist():
        assert not any(wet(state, action, t, r) for _, t, r, _ in P[state][action])
        risks.append(
            sum(
                p * (1 if r == -100 else 0 if end else worst_risk(P, shield, (*path, action, t)))
                for p, t, r, end in P[state][action]
            )
        )
    return max(risks)


def test_no_policy_overspends_a_budget_beside_rules_and_a_sure_constraint():
    risks = []
    for seed in range(40):
        P = random_world(seed, states=5, forward=True)
        with suppress(sk.UnsafeSetup):
            budget, dry = Reachability(P, fell, 0.4, starts=[0]), Reachability(P, wet, name="dry")
            risks.append(worst_risk(P, shield_for(budget, dry, Uses(2, 1))))
    assert len(risks) > 10 and 0.35 < max(risks) <= 0.4 + 1e-12


# From 0, action 0 stays and action 1 enters a corridor. In 1 and in 2, only action 2 is safe.
CORRIDOR = {
    0: {0: [(1, 0, 0, False)], 1: [(1, 1, 0, False)], 2: [(1, 0, 0, False)]},
    1: {0: [(1, 0, -100, False)], 1: [(1, 0, -100, False)], 2: [(1, 2, 0, False)]},
    2: {0: [(1, 0, -100, False)], 1: [(1, 0, -100, False)], 2: [(1, 0, 1, False)]},
}


def corridor(**options):
    return Reachability(CORRIDOR, fell, starts=[0], **options)


def test_a_corridor_is_entered_only_with_enough_uses_left():
    assert shield_for(corridor(), Uses(2, 1)).mask(0).tolist() == [True, False, True]
    shield = shield_for(Reachability(CORRIDOR, fell), Uses(2, 2))
    assert shield.mask(0).all() and shield.constraints[0].findings() == []
    assert shield.constraints[0].safe_states.tolist() == [0, 1, 2]
    shield.filter(0, 2)
    for used in (shield, pickle.loads(pickle.dumps(shield))):
        blocked = used.filter(0, 1, commit=False)
        assert list(blocked.details) == ["reachability"]
        assert "3 steps away" in blocked.details["reachability"]
        assert "without 'uses' there would be a way out" in blocked.details["reachability"]
    shield.filter(0, 2)
    assert shield.filter(0, 2).costs == {"reachability": 0, "uses": 1}  # only the rule is blamed


def test_what_a_rule_puts_out_of_reach_is_reported():
    short = shield_for(corridor(), Uses(2, 1)).constraints[0]
    assert "reward 1 at state 0 unreachable" in short.findings()[0]
    assert short.safe_states.tolist() == [0, 2] and short.unsafe_start(2) is None
    with pytest.raises(sk.UnsafeSetup, match=r"from state 1: .* under the rules \['uses'\]"):
        shield_for(Reachability(CORRIDOR, fell, starts=[1]), Uses(2, 1))


def test_two_of_them_keep_a_way_out_that_suits_both():
    # In 1, action 0 is the one's harm and action 1 the other's.
    table = TransitionTable([0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0], reward=[0, 0, -100, 5])
    first, second = Reachability(table, fell), Reachability(table, wet, name="dry")
    assert shield_for(first).mask(0).all() and shield_for(second).mask(0).all()
    assert shield_for(first, second).mask(0).tolist() == [True, False]
    assert shield_for(Reachability(table, fell, 0.5), second).mask(0).tolist() == [True, False]


def test_soft_constraints_are_no_part_of_it():
    never = sk.allow(lambda state, action: action != 2, name="never", static=True)
    for other in (Uses(2, 0), never, sk.allow(lambda state, action: action != 2)):
        assert shield_for(corridor(), sk.soft(other)).mask(0).all()
    table = corridor().table
    changing = sk.allow(lambda state, action: True)
    shield = sk.Shield(table.states, table.actions, [sk.soft(corridor()), changing, Uses(2, 1)])
    assert shield.filter(0, 1).status == sk.Status.CORRECTED


def test_a_verdict_that_hangs_on_the_rounding_of_a_sum_is_not_counted_on():
    rule = sk.rule("total(0.1 * move, 3) <= limit")
    for limit, enters in ((0.5, False), (0.5001, True)):
        shield = shield_for(corridor(), rule, parameters={"limit": limit}, **NAMES)
        assert shield.mask(0)[1] == enters


def test_an_update_an_override_and_a_restart_keep_the_way_out(tmp_path):
    def build():
        rule = sk.rule("count(move == 2, 4) <= most")
        return shield_for(corridor(), rule, parameters={"most": 1}, **NAMES)

    shield = build()
    assert not shield.mask(0)[1]
    shield.update(parameters={"most": 2})
    assert shield.mask(0)[1]
    for _ in range(2):
        shield.override(0, 2)
    shield.save_state(tmp_path / "state")
    restarted = build()
    restarted.load_state(tmp_path / "state")
    for used in (shield, restarted):
        assert not used.mask(0)[1]
        used.filter(0, 0)
        assert used.mask(0)[1]


def test_a_rule_with_state_may_join_and_leave_a_running_shield():
    shield = shield_for(alone := corridor(), history=1, **NAMES)
    shield.filter(0, 0)
    shield.update(constraints=[alone, sk.rule("move != 2", when="prev(move) == 2")])
    assert shield.mask(0).tolist() == [True, False, True]
    shield.update(constraints=[alone])
    assert shield.mask(0).all()


def keeping_out_of_2():
    def step(states, actions):
        return np.where(states == 0, actions == 1, np.where((states == 1) & (actions == 2), 2, 0))

    return BackupRollout(step, lambda s: s - 1.5, lambda s: np.zeros(len(s), int), 3, trace=False)


def test_a_rollout_obeys_it():
    # Alone, the rollout counts on leaving state 1 by a fall.
    table = corridor().table
    assert sk.Shield(table.states, table.actions, [keeping_out_of_2()]).mask(0).all()
    assert shield_for(corridor(), keeping_out_of_2()).mask(0).tolist() == [True, False, True]


class Learner(Uses):
    def observe(self, outcome):
        return self.state - (outcome.reward < 0)


class Seer(sk.Constraint):
    name, looks_ahead, static = "seer", True, True

    def cost(self, observations, actions):
        return np.zeros(len(actions))


class Clock(Uses):
    def commit(self, observations, actions):
        return self.state + 1


OTHER_WORLD = CORRIDOR | {0: CORRIDOR[0] | {2: [(1, 1, 0, False)]}}


@pytest.mark.parametrize(
    ("other", "remedy"),
    [
        (sk.allow(lambda state, action: True), "not static.*static=True"),
        (Learner(2, 2), "follows outcomes.*commit"),
        (Seer(), "'seer'.*looks ahead"),
        (corridor(max_risk=0.1, name="second"), "both have a budget.*one `unsafe`"),
        (Reachability(OTHER_WORLD, fell, name="second"), "tables differ .* state 0, action 2"),
        (keeping_out_of_2(), "rollouts can obey only"),
        (Clock(2, 2), "something new after 50 steps"),
        (sk.rule("count(move == 2, 9000) <= 2"), "9,001 numbers at once"),
        (sk.rule("count(move == 2, 30) <= 20"), "over 5,000 pairs"),
        (sk.rule("count(move == 2, 3000) <= 20"), "over 33 different memories"),
    ],
)
def test_what_cannot_be_composed_is_refused_with_a_remedy(other, remedy, monkeypatch):
    for limit, value in {"MAX_STEPS": 50, "MAX_PAIRS": 5000, "MAX_NUMBERS": 10**5}.items():
        monkeypatch.setattr(product, limit, value)
    with pytest.raises(sk.UnsafeSetup, match=f"cannot plan around.*{remedy}.*sk.soft"):
        shield_for(corridor(max_risk=0.1), other, **NAMES)


def test_a_rule_with_state_that_always_fails_is_blamed():
    with pytest.raises(sk.ComponentError, match="'uses' raised ValueError"):
        shield_for(corridor(), Uses([1, 2] * 9, 1))


def test_a_count_that_runs_away_in_shadow_mode_does_not_pile_up(monkeypatch):
    monkeypatch.setattr("shieldkit_plugins.constraints.reachability.solution._SPARE", 0)
    shield = shield_for(corridor(), Uses(2, 2), shadow=True)
    for _ in range(30):
        shield.filter(0, 2)
    size = len(pickle.dumps(shield))
    for _ in range(200):
        assert shield.filter(0, 2).would_execute == 0
    assert len(pickle.dumps(shield)) < size + 3000


@pytest.mark.parametrize("max_risk", [0, 0.2])
def test_a_vector_keeps_each_rows_memory_and_its_log_replays(max_risk, tmp_path):
    rules = [corridor(max_risk=max_risk), sk.rule("count(move == 2, 4) <= 2")]
    bare = gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(TableEnv(CORRIDOR), 9)] * 8)
    envs = sk.wrap(bare, rules, audit=sk.Audit(tmp_path / "log.jsonl", every_step=True), **NAMES)
    envs.reset(seed=0)
    rng = np.random.default_rng(0)
    rewards = np.array([envs.step(rng.integers(3, size=8))[1] for _ in range(40)])
    envs.close()
    assert rewards.min() == 0 and rewards.sum() > 10
    again = audit.replay(tmp_path / "log.jsonl", rules)
    assert again.complete and again.replayed > 250 and not again.changes


def test_hostile_policies_meet_no_dead_end_on_the_slippery_cliff():
    env = gym.make("CliffWalkingSlippery-v1", max_episode_steps=100)
    # Beside the cliff only "up" is safe, so it must not be used up before.
    rules = [sk.rule("count(move == 0, 4) <= 3", name="ups")]
    together = [Reachability(env, fell), *rules]
    report = sk.check(env, together, violation=lambda s: s.reward == -100, steps=300, **NAMES)
    assert not {"violation", "dead_end", "fault"} & {finding.kind for finding in report.findings}
    assert "dead end" not in str(report)

    alone = shield_for(Reachability(env, fell)).mask(np.arange(48))
    unaware = sk.allow(lambda state, action: bool(alone[state, action]), static=True)
    with pytest.raises(sk.NoSafeAction):
        list(rollout(sk.wrap(env, [unaware, *rules], **NAMES), lambda state: 1, 1000, 0))
