"""The futures that have been simulated from each environment's present, kept as a tree.

A rollout's state is a row of numbers: the number of a moment in the tree, the harm of the step that
led to it, whether that step ended the episode, and the observation. No step is simulated twice, so
verifying a plan that the search has just found costs look-ups alone. When the real environment
steps, the moment that it reaches becomes the root, and the rest of the tree is freed.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from shieldkit import Context, Step
from shieldkit.spaces import trees
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import Snapshots, Unsuitable

#: The columns of a state.
NUMBER, HARM, ENDED, OBSERVATION = 0, 1, 2, slice(3, None)
#: `ENDED` is 0 or 1, except in a rollout whose episode must go on. There it is one of these.
MUST_GO_ON, CUT_SHORT = -1.0, 2.0
#: A tree that grows by this much while its environment stands still is begun anew.
MAX_TREE_BYTES = 2**26

_HARMLESS = -1.0
_ULPS = 4
# These are tested at every simulated step, so they are not built anew each time.
_MUTABLE, _VERDICTS = (np.ndarray, list), (bool, np.bool_, str)
_NUMBERS = float, int, np.floating, np.integer


@dataclass(slots=True, weakref_slot=True, eq=False)
class Moment:
    """One simulated state.

    Attributes:
        push: What is added to the state vector before each step from here on, if anything.
        following: The moments that have been reached from it, by the bytes of the action.
        step: The step that led to it.
        decision: The decision in which `harm` was last asked about that step.
    """

    copy: Snapshots
    snapshot: bytes
    observation: Any
    state: Array
    push: Array | None = None
    following: dict[Any, Moment] = field(default_factory=dict)
    step: Step | None = None
    decision: int = 0


class Futures:
    """Steps the private copies of a shield's environments.

    Attributes:
        steps: How many steps have been simulated.
        ended_unharmed: Whether one of them has ended its episode without harm.
        judged: What the rollouts of the present decision have come to.
        lock: Held while a copy is in use, since an explanation may be asked for in any thread.
        practising: While it is a set, no tree is kept, and this holds where each run has got to.
    """

    def __init__(
        self, copies: Sequence[Snapshots], harm: Callable[[Step], Any], spaces: Context, noisy: bool
    ) -> None:
        self.copies, self._harm, self._noisy = copies, harm, noisy
        self.actions, self.layout = spaces.actions, Layout(spaces.observations.space)
        dtypes = [np.dtype(leaf.dtype) for leaf in self.layout.leaves.values()]
        self._rounding = _ULPS * self.layout.per_column(
            float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0 for dtype in dtypes
        )
        self.steps, self.ended_unharmed = 0, False
        self.judged: dict[bytes, Array] = {}
        self._decision = 0
        self.lock = threading.RLock()
        self.practising: set[Moment] | None = None
        self._numbers = itertools.count()
        self._moments = WeakValueDictionary[float, Moment]()
        self._roots: dict[int, list[Moment]] = {}  # the present, and the moment before it
        self._grown = [0] * len(copies)
        self._rows = {id(copy): row for row, copy in enumerate(copies)}

    def enter(self, decision: int) -> None:
        """In a new decision, forget every verdict: `harm` may read a value that has changed."""
        if decision != self._decision:
            self._decision, self.judged = decision, {}

    def present(self, rows: Array, observations: Any) -> Array:
        """Return the states of these real environments, which must show these observations."""
        seen = self.layout.flatten(observations, len(rows))
        with self.lock:
            roots = {row: self._root(row, seen[at], observations, at) for row, at in _firsts(rows)}
        states = np.array([roots[row].state for row in rows.tolist()])
        states = states.reshape(len(rows), OBSERVATION.start + self.layout.size)
        if not np.array_equal(states[:, OBSERVATION], seen):
            for at in np.flatnonzero(self.differing(states[:, OBSERVATION], seen).any(axis=1))[:1]:
                raise Unsuitable(
                    f"it shows {show(states[at, OBSERVATION])}, and the shield was asked about "
                    f"{show(seen[at])}; a simulator can judge only the present, as the "
                    "unwrapped environment shows it"
                )
        return states

    def advance(self, states: Array, actions: Array) -> Array:
        """Return the states that follow. One that is harmed or has ended stays as it is."""
        following, executed = states.copy(), actions.astype(self.actions.dtype)
        for at, (number, harm, ended) in enumerate(states[:, : OBSERVATION.start].tolist()):
            if ended > 0 or not harm <= 0:
                continue
            moment = self._moments[number]
            reached = self.after(moment, executed[at, ...])
            following[at] = reached.state
            if ended == MUST_GO_ON:
                following[at, ENDED] = CUT_SHORT if reached.state[ENDED] else MUST_GO_ON
            if self.practising is not None:
                self.practising.discard(moment)
                self.practising.add(reached)
        return following

    def moments(self, states: Array) -> list[Moment]:
        return [self._moments[number] for number in states[:, NUMBER].tolist()]

    def vector(self, moment: Moment) -> Array:
        """Return the elements of a moment's state that `disturbance` bounds."""
        with self.lock:
            moment.copy.restore(moment.snapshot)
            return moment.copy.vector(moment.copy.private)

    def pushed(self, states: Array, push: Array) -> Array:
        """Return the same states, in futures where every step begins with this push."""
        twins, key = [], ("push", push.tobytes())
        for moment in self.moments(states):
            if key not in moment.following:
                twin = self.moment(moment.copy, moment.snapshot, moment.observation, push=push)
                moment.following[key] = twin
            twins.append(moment.following[key].state)
        pushed = np.array(twins)
        pushed[:, ENDED] = states[:, ENDED]
        return pushed

    def after(self, moment: Moment, action: Array) -> Moment:
        """Return the moment after an action, which has the dtype of the space."""
        if (known := moment.following.get(key := action.tobytes())) is not None:
            return known if known.decision == self._decision else self._with_harm(known)
        copy = moment.copy
        with self.lock:
            copy.restore(moment.snapshot)
            if moment.push is not None:
                copy.move(copy.vector(copy.private) + moment.push)
            copy.calm.rewind()
            reached = self.step(moment, action)
            if copy.calm.used and not self._noisy:
                raise Unsuitable(
                    "its step draws random numbers, which the shield must not foresee; give "
                    "disturbance=, the most that they move each element of the state in one step"
                )
        if self.practising is None:
            moment.following[key] = reached
            self._grown[self._rows[id(copy)]] += len(reached.snapshot) + 2 * reached.state.nbytes
        return reached

    def step(self, moment: Moment, action: Array) -> Moment:
        """Step the private copy from where it stands, which is at this moment."""
        copy, space = moment.copy, self.actions
        sent = space.value_one(action) if space.mixed else action if action.ndim else action[()]
        if isinstance(sent, np.integer):
            sent = int(sent)
        self.steps += 1
        after, reward, terminated, truncated, info = copy.private.step(trees.copy(sent))
        snapshot, after = copy.take(copy.private), trees.copy(after)
        reached = self.moment(copy, snapshot, after, bool(terminated), moment.push)
        # A truncation ends nothing: what would follow it is judged as if time had not run out.
        results = float(reward), bool(terminated), bool(truncated), trees.map_leaves(_own, info)
        reached.step = Step(moment.observation, sent, after, *results)
        return self._with_harm(reached)

    def moment(
        self,
        copy: Snapshots,
        snapshot: bytes,
        observation: Any,
        ended: bool = False,
        push: Array | None = None,
    ) -> Moment:
        """Return a new moment. Its number means something for as long as the moment is held."""
        state, number = np.empty(OBSERVATION.start + self.layout.size), next(self._numbers)
        state[NUMBER], state[HARM], state[ENDED] = number, _HARMLESS, ended
        state[OBSERVATION] = self.layout.flatten_one(observation)
        self._moments[number] = made = Moment(copy, snapshot, observation, state, push)
        return made

    def judged_at(self, row: int, seen: Array) -> Moment | None:
        """Return the latest present of an environment that showed this flat observation."""
        for root in self._roots.get(row, ()):
            if not self.differing(root.state[OBSERVATION], seen).any():
                return root
        return None

    def differing(self, first: Array, second: Array) -> Array:
        """Return where flat observations differ by more than a cast to their dtype explains."""
        with np.errstate(invalid="ignore"):
            near = np.abs(first - second) <= self._rounding * np.abs(first)
        differ: Array = ~(near | (first == second))
        return differ

    def _with_harm(self, moment: Moment) -> Moment:
        step = moment.step
        assert step is not None
        try:
            own = *map(trees.copy, step[:3]), *step[3:6], dict(step.info)
            harm = self._harm(Step._make(own))
        except Exception as error:
            raise Unsuitable(
                f"harm raised {type(error).__name__}: {error}; it is given the sk.Step of the "
                f"unwrapped environment, whose info has the keys {show(list(step.info))}"
            ) from error
        moment.state[HARM] = cost = _as_cost(harm)
        moment.decision = self._decision
        self.ended_unharmed |= step.terminated and cost <= 0
        return moment

    def _root(self, row: int, seen: Array, observations: Any, at: int) -> Moment:
        if row >= len(self.copies):
            raise Unsuitable(
                f"the shield was asked about row {row}, and follows {len(self.copies)} "
                "environment(s); give it the vector environment"
            )
        copy, last = self.copies[row], self._roots.get(row, [None])[0]
        snapshot = copy.take(copy.real)
        if last is not None and last.snapshot == snapshot:
            if self._grown[row] > MAX_TREE_BYTES:
                last.following = {}
                self._grown[row] = 0
            return last
        reached = () if last is None or self._noisy else last.following.values()
        root = next(
            (one for one in reached if one.snapshot == snapshot and not one.state[ENDED]), None
        )
        if root is None or self.differing(root.state[OBSERVATION], seen).any():
            copy.refresh()
            if (shown := copy.observation()) is None:
                shown = trees.row(observations, at)
            root = self.moment(copy, snapshot, trees.copy(shown))
        root.state[HARM] = _HARMLESS  # whatever the last step did, it is past
        if last is not None:
            last.following = {}
        self._roots[row], self._grown[row] = [root] if last is None else [root, last], 0
        return root


def going_on(states: Array) -> Array:
    """Return the same states, for rollouts in which the end of the episode counts as harm."""
    marked = states.copy()
    marked[:, ENDED] = MUST_GO_ON
    return marked


def _own(value: Any) -> Any:
    """Return a value of `info` that the environment cannot overwrite at its next step."""
    return value.copy() if isinstance(value, _MUTABLE) else value


def _firsts(rows: Array) -> list[tuple[int, int]]:
    """Return each distinct row, with a position at which it occurs."""
    return list({row: at for at, row in enumerate(rows.tolist())}.items())


def _as_cost(harm: Any) -> float:
    """Return what `harm` gave as a cost. It may answer as a `violation` function does, too."""
    if isinstance(harm, _VERDICTS):
        return 1.0 if harm else _HARMLESS
    if isinstance(harm, _NUMBERS):
        return float(harm)
    if isinstance(harm, np.ndarray) and not harm.ndim and harm.dtype.kind in "fiub":
        return _as_cost(harm.item())
    if isinstance(harm, list | tuple | set) and all(isinstance(name, str) for name in harm):
        return _as_cost(any(harm))
    raise Unsuitable(
        f"harm returned {show(harm)}; it must return a bool, or one number that is above 0 for "
        f"harm. It is given an sk.Step, with {', '.join(Step._fields)}"
    )
