"""Every entry point does what the reference shield does, whatever fails, lies or is interrupted."""

import copy
import logging
import tempfile
import warnings
from math import inf, nan

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import shieldkit as sk
from tests.kernel import scripted
from tests.kernel.reference import Raised, Reference
from tests.kernel.scripted import ACTIONS, STATES

ROWS = 3
OBSERVATION = st.integers(0, STATES - 1)
ACTION = st.integers(0, ACTIONS - 1)
REWARD = st.sampled_from(
    [0.0, 1.0, 2.0, 3.0] * 2 + [scripted.CONTRADICTS, scripted.IS_COVERED, scripted.BREAKS]
)
ANY_OBSERVATION = st.sampled_from([*range(STATES)] * 3 + [nan])
ANY_ACTION = st.sampled_from([*range(ACTIONS)] * 4 + [ACTIONS, nan, inf])
MASK = st.lists(st.sampled_from([True, True, False]), min_size=ACTIONS, max_size=ACTIONS)
CEILINGS = st.lists(
    st.sampled_from([3, 3, 3, 2, 1, 0, -1, nan, None]), min_size=STATES, max_size=STATES
)
SOFT = st.sampled_from([(False, False)] * 2 + [(True, False), (False, True), (True, True)])
SOME_ROWS = st.lists(st.integers(0, ROWS - 1), min_size=1, unique=True)


def each_row(strategy):
    return st.lists(strategy, min_size=ROWS, max_size=ROWS)


def plain(value):
    """Return nested numbers in a form in which NaN equals NaN."""
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return repr(float(value)) if isinstance(value, int | float | np.number) else value


def fate(decision):
    action = np.ravel(decision.action).item()
    return decision.status, action, decision.error and type(decision.error).__name__


class Compared(RuleBasedStateMachine):
    """Builds a shield and its reference, and compares their answers, counts, logs and state."""

    @initialize(
        ceilings=CEILINGS,
        form=st.sampled_from(["batched", "on device", "by row", "table", "linear", "mixed"]),
        lying=st.booleans(),
        style=st.sampled_from(["returned", "in place", "assigned"]),
        blind=st.integers(1, 2 * STATES),
        fallback=st.sampled_from([None, "fixed", "function"]),
        shadow=st.sampled_from([False, False, True]),
        every_step=st.booleans(),
        soft=SOFT,
    )
    def build(self, ceilings, form, lying, style, blind, fallback, shadow, every_step, soft):
        self.mixed, form = form == "mixed", "linear" if form == "mixed" else form
        self.box, self.trap = form == "linear", scripted.Trap()
        lying = lying and form not in ("table", "linear")

        def rules(ceilings, soft, trap):
            if self.box:  # a NaN limit is the solver's business
                ceilings = [3 if ceiling != ceiling else ceiling for ceiling in ceilings]
            return (
                scripted.Ceiling(ceilings, lying, trap, soft[0]),
                scripted.Tank(blind, trap, soft[1]),
            )

        def constraints(ceilings, soft):
            ceiling, tank = rules(ceilings, soft, self.trap)
            both = scripted.ceiling_as(form, ceiling), scripted.tank_as(style, tank, self.box)
            return [sk.soft(one) if mark else one for one, mark in zip(both, soft, strict=True)]

        self.rules, self.constraints, self.setup = rules, constraints, (ceilings, soft)
        options = fallback and 1, shadow, every_step
        self.reference = Reference(rules(*self.setup, scripted.Trap()), range(ACTIONS), *options)
        self.disk, logger = scripted.Disk(self.trap), logging.Logger("audit")
        logger.addHandler(self.disk)
        one = self.spelt(1)
        box = gym.spaces.Box(0, ACTIONS - 1, (1,), np.int8 if self.mixed else np.float32)
        self.actions = box if self.box else gym.spaces.Discrete(ACTIONS)
        self.options = {
            "scorers": [scripted.PrefersLarge(self.trap)],
            "fallback": {"fixed": one, "function": lambda observation: one}.get(fallback),
            "shadow": shadow,
            "audit": sk.Audit(logger, every_step=every_step),
        }
        self.attach(self.actions, constraints(*self.setup), **self.options)

    def spelt(self, action):
        return np.array([action], np.float32) if self.box else action

    def rank(self, proposal, values=None):
        if self.box:
            return lambda action: -abs(action - proposal)
        return (lambda action: action) if values is None else values.__getitem__

    def compare(self, real, expected):
        """Run both. Return the name of what was raised, if anything was."""
        self.trap.sprung = None
        try:
            with warnings.catch_warnings(action="ignore", category=sk.ShieldWarning):
                answer = real()
        except sk.ShieldError as error:
            answer = type(error).__name__
        except KeyboardInterrupt:
            return "KeyboardInterrupt"
        assert self.trap.sprung is None
        try:
            wanted = expected()
        except Raised as error:
            wanted = str(error)
        assert plain(answer) == plain(wanted)
        return answer if isinstance(answer, str) else None

    def catch_up(self):
        """After an interrupt, take the counts and the log as they are."""
        self.reference.log = list(self.disk.records)
        stats = self.shield.stats
        self.reference.counts.clear()
        self.reference.counts.update({**stats.by_status, "model_errors": stats.model_errors})

    @rule(full=st.sampled_from([False, False, True]))
    def fill_the_disk(self, full):
        self.disk.full, self.reference.log_works = full, not full

    @rule(point=st.sampled_from([None, "cost", "score", "commit", "log", "observe", "step"]))
    def set_a_trap(self, point):
        self.trap.point = point

    @rule(ceilings=CEILINGS, soft=SOFT, bad=st.sampled_from([False, False, False, True]))
    def update(self, ceilings, soft, bad):
        given = self.constraints(ceilings, soft)

        def expected():
            if bad:
                raise Raised("ConfigError")
            self.reference.update(self.rules(ceilings, soft, scripted.Trap()))
            self.setup = ceilings, soft

        # An interrupt, as a table is filled or the record is written, must change nothing.
        self.compare(lambda: self.shield.update(constraints=given + given[: int(bad)]), expected)

    @invariant()
    def counts_and_log_agree(self):
        stats, counts = self.shield.stats, self.reference.counts
        assert stats.by_status == {status: counts[status] for status in sk.Status}
        assert stats.model_errors == counts["model_errors"]
        assert plain(self.disk.records) == plain(self.reference.log)


class Bare(Compared):
    """`filter`, `filter_batch`, `mask`, `observe` and `reset`, on arrays and on tensors."""

    def attach(self, actions, constraints, **options):
        self.shield = sk.Shield(gym.spaces.Discrete(STATES), actions, constraints, **options)

    @rule(
        rows=SOME_ROWS,
        observations=each_row(ANY_OBSERVATION),
        proposals=each_row(ANY_ACTION),
        values=st.none() | each_row(st.permutations(range(ACTIONS))),
        masks=st.none() | each_row(MASK),
        way=st.sampled_from(["single", "arrays", "tensors"]),
        commit=st.sampled_from([True, True, True, False]),
        rewards=st.none() | each_row(REWARD),
        reset=st.lists(st.integers(0, ROWS - 1), max_size=1),
    )
    def step(self, rows, observations, proposals, values, masks, way, commit, rewards, reset):
        rows = rows[:1] if way == "single" else rows
        if self.box:
            values = masks = None
        else:
            proposals = [0 if proposal == ACTIONS else proposal for proposal in proposals]
        given = {"values": values, "mask": masks}

        def column(values):
            array = np.array([values[row] for row in rows])
            return torch.tensor(array) if way == "tensors" else array

        def decide():
            spelt = [self.spelt(proposal) for proposal in proposals]
            if way == "single":
                (row,) = rows
                options = {key: value[row] for key, value in given.items() if value}
                case = observations[row], spelt[row]
                return [fate(self.shield.filter(*case, row=row, commit=commit, **options))]
            options = {key: column(value) for key, value in given.items() if value}
            batch = column(observations), column(spelt)
            decisions = self.shield.filter_batch(*batch, rows=rows, commit=commit, **options)
            fates = [fate(decision) for decision in decisions]
            arrays = decisions.status.tolist(), decisions.action.reshape(-1).tolist()
            assert plain(list(zip(*arrays, strict=True))) == plain([f[:2] for f in fates])
            assert torch.is_tensor(decisions.action) == (way == "tensors")
            return fates

        cases = {
            row: (
                observations[row],
                proposals[row],
                self.rank(proposals[row], values and values[row]),
                masks and masks[row],
            )
            for row in rows
        }
        raised = self.compare(decide, lambda: self.reference.filter(cases, commit))
        if self.trap.sprung == "log" and self.would_release(cases):
            self.doubt_if_interrupted_at("log", rows)
        for row in reset:
            self.shield.reset([row])
            self.reference.reset(row)
        if rewards is None or raised or not commit:
            return

        def observe():
            if way == "single":
                return self.shield.observe(0, rewards[rows[0]], False, row=rows[0])
            return self.shield.observe(column([0] * ROWS), column(rewards), column([False] * ROWS))

        awaited, self.trap.point = (
            list(self.reference.awaited),
            self.trap.point == "observe" and "observe",
        )
        self.compare(observe, lambda: self.reference.observe(rewards))
        self.doubt_if_interrupted_at("observe", awaited)

    @rule(row=st.integers(0, ROWS - 1), observation=OBSERVATION, action=ACTION, reward=REWARD)
    def override(self, row, observation, action, reward):
        self.trap.point = None
        self.compare(
            lambda: self.shield.override(observation, self.spelt(action), row=row),
            lambda: self.reference.override(row, observation, action),
        )
        if reward == 1.0:  # with its outcome still awaited
            self.restart()
        self.compare(
            lambda: self.shield.observe(0, reward, False, row=row),
            lambda: self.reference.observe({row: reward}),
        )

    @rule()
    def restart(self):
        """The reference never stops. Only the counts start again."""
        self.trap.point, self.disk.full, self.reference.log_works = None, False, True
        with tempfile.TemporaryDirectory() as folder:
            self.shield.save_state(f"{folder}/state")
            self.attach(self.actions, self.constraints(*self.setup), **self.options)
            self.shield.load_state(f"{folder}/state")
        self.reference.counts.clear()

    def would_release(self, cases):
        trial = copy.deepcopy(self.reference)
        trial.log_works = True
        try:
            return bool(trial.filter(cases))
        except Raised:
            return False

    def doubt_if_interrupted_at(self, point, rows):
        """An interrupt at any other point must change nothing."""
        if self.trap.sprung == point:
            for row in rows:
                self.reference.doubts.setdefault(row, "ShieldError")

    @precondition(lambda self: not self.box)
    @rule(
        rows=SOME_ROWS,
        observations=each_row(ANY_OBSERVATION),
        masks=st.none() | each_row(MASK),
        single=st.booleans(),
        kind=st.sampled_from([np.array, torch.tensor]),
    )
    def mask(self, rows, observations, masks, single, kind):
        rows = rows[:1] if single else rows
        seen, own = [observations[r] for r in rows], masks and [masks[r] for r in rows]

        def real():
            if single:
                return [self.shield.mask(kind(seen[0]), mask=own and own[0], rows=rows).tolist()]
            return self.shield.mask(kind(seen), mask=own, rows=rows).tolist()

        self.compare(
            real,
            lambda: [self.reference.mask(r, observations[r], masks and masks[r]) for r in rows],
        )

    @rule()
    def reset(self):
        self.shield.reset()
        for row in range(ROWS):
            self.reference.reset(row)


class Guarded(Compared):
    def attach(self, actions, constraints, **options):
        self.shield = sk.Shield(gym.spaces.Discrete(STATES), actions, constraints, **options)
        self.guard = self.shield.guard(lambda observation, proposal: self.spelt(proposal))

    @rule(observation=ANY_OBSERVATION, proposal=ACTION)
    def call(self, observation, proposal):
        def expected():
            self.reference.observe([nan])
            return self.reference.filter({0: (observation, proposal, self.rank(proposal), None)})[
                0
            ][1]

        raised = self.compare(lambda: np.ravel(self.guard(observation, proposal)).item(), expected)
        if raised == "KeyboardInterrupt":
            self.catch_up()
            self.reset()

    @rule()
    def reset(self):
        self.guard.reset()
        self.reference.reset(0)


class Wrapped(Compared):
    """What the plant executes is what the reference releases, and nothing else."""

    width = 1

    def attach(self, actions, constraints, **options):
        self.plants = [scripted.Plant(actions, self.trap) for _ in range(self.width)]
        makers = [lambda plant=plant: plant for plant in self.plants]
        vector = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
        self.env = sk.wrap(vector if self.width > 1 else self.plants[0], constraints, **options)
        self.shield = self.env.shield
        self.reset()

    @rule(proposals=each_row(ACTION), following=each_row(st.tuples(OBSERVATION, REWARD)))
    def step(self, proposals, following):
        rows, released = range(self.width), []
        for plant, outcome in zip(self.plants, following, strict=False):
            plant.following, plant.executed = outcome, []

        def real():
            spelt = [self.spelt(proposals[row]) for row in rows]
            report = self.env.step(np.array(spelt) if self.width > 1 else spelt[0])[-1]["shield"]
            columns = (np.ravel(report[key]).tolist() for key in ("status", "action"))
            return list(zip(*columns, strict=True))

        def expected():
            cases = {r: (self.seen[r], proposals[r], self.rank(proposals[r]), None) for r in rows}
            released.extend(verdict[:2] for verdict in self.reference.filter(cases))
            self.seen = [observation for observation, _ in following]
            self.reference.observe([reward for _, reward in following])
            return released

        raised = self.compare(real, expected)
        if raised != "KeyboardInterrupt":
            executed = [action for plant in self.plants for action in plant.executed]
            assert executed == [action for _, action in released]
        if raised == "KeyboardInterrupt" or (raised and released):
            # Nobody knows where the plant is, so nothing may be executed before a reset.
            self.catch_up()
            self.trap.point = None
            before = [len(plant.executed) for plant in self.plants]
            assert self.raises(real)
            assert before == [len(plant.executed) for plant in self.plants]
            self.reset()

    def raises(self, call):
        try:
            call()
        except (sk.ShieldError, gym.error.ResetNeeded):
            return True
        return False

    @precondition(lambda self: not self.box)
    @rule()
    def action_masks(self):
        self.compare(
            lambda: np.atleast_2d(self.env.action_masks()).tolist(),
            lambda: [self.reference.mask(row, self.seen[row], None) for row in range(self.width)],
        )

    @rule()
    def reset(self):
        self.env.reset()
        self.seen = [0] * ROWS
        for row in range(ROWS):
            self.reference.reset(row)


class VectorWrapped(Wrapped):
    width = ROWS


def case_of(machine, examples):
    machine.TestCase.settings = settings(
        max_examples=examples,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return machine.TestCase


TestBare = case_of(Bare, 150)
TestGuarded = case_of(Guarded, 40)
TestWrapped = case_of(Wrapped, 50)
TestVectorWrapped = case_of(VectorWrapped, 50)
