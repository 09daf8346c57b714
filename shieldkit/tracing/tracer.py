"""Tracing a function along all its branches, and checking the trace against the function."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, Space

from shieldkit.errors import ConfigError
from shieldkit.graphs.assembler import Assembler
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.spaces import trees
from shieldkit.spaces.layout import Layout, from_leaves
from shieldkit.spaces.trees import Array
from shieldkit.tracing.arrays import Traced, holds_symbols, lifted
from shieldkit.tracing.blind_spots import refuse_blind_spots
from shieldkit.tracing.isolation import Isolation
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.recorder import Recorder, Refusal, users_line
from shieldkit.tracing.traces import Trace, tape_of
from shieldkit.tracing.upkeep import Stop, Untraceable

#: The most paths through one function, and the most numbers in its arguments.
MAX_PATHS = 64
MAX_INPUTS = 4096

_STORES = (
    "it changes a value outside itself, such as a count or an integral, and its graph would not; "
    "make it depend on its arguments alone"
)
_SAMPLES = 48
_LAYER_UNITS = 4096
# A trace may differ from its function by this share of a result's usual size.
_AGREEMENT, _NEAR_AGREEMENT = 1e-9, 1e-4

#: `read(result, size, as_array)` returns a function's result for `size` rows as [size, k], or
#: raises if it is wrong. It serves for numbers and for symbols, so it converts by `as_array`.
Reader = Callable[[Any, int, Callable[[Any], Any]], Any]


def trace(
    part: str,
    function: Callable[..., Any],
    spaces: Sequence[Space[Any]],
    read: Reader,
    readings: Readings,
    *,
    batched: bool,
    static: bool,
    layers: bool = False,
    widened: bool = False,
    narrow: bool = False,
    nearly: bool = False,
    stateless: bool = False,
) -> Trace:
    """Trace a function of an observation, or of that and an action. Raise `Untraceable` if not.

    The trace is checked against the function on seeded samples: against an isolated copy of it,
    so that it is not disturbed, unless it is `static` and so keeps nothing. With `layers`, large
    products are kept whole; such a trace has no `graph`. Unless observations are `widened`
    for it, their integers keep their own type, in which sums may wrap round. Their floats are
    float64, unless the trace is `narrow`: then they have the space's dtypes, and NumPy's rounding.
    One that is `nearly` so serves where the function cannot be called. It rounds the observation
    to those dtypes itself, and does what it cannot reproduce in float64, and rounds that too.
    A function that has to be `stateless` is refused, uncalled, if it stores anything.
    """
    try:
        layouts = [Layout(space, "a trace") for space in spaces]
    except ConfigError:
        raise Untraceable(
            {part: Stop("its arguments are not all numbers of a fixed shape")}
        ) from None
    try:
        if sum(sizes := [layout.size for layout in layouts]) > MAX_INPUTS:
            raise Refusal(f"its arguments hold more than {MAX_INPUTS:,} numbers")
        with np.errstate(all="ignore"):
            recorder = Recorder(Assembler(sizes[0], _LAYER_UNITS * layers, sum(sizes[1:])))
            recorder.narrow, recorder.nearly = narrow or nearly, nearly
            traced = _recorded(
                recorder, function, layouts, read, readings, batched, stateless, widened
            )
            if static:
                for code in recorder.reached:
                    refuse_blind_spots(code)
            agreement = _NEAR_AGREEMENT if nearly else _AGREEMENT
            _check(traced, function, layouts, read, batched, static, recorder.narrow, agreement)
    except Refusal as refusal:
        raise Untraceable({part: Stop(refusal.reason, refusal.line)}) from None
    except Exception as error:  # the function works untraced, so this must not stop a shield
        raise Untraceable({part: Stop(f"tracing it raised {error!r}")}) from None
    return traced


def _recorded(
    recorder: Recorder,
    function: Any,
    layouts: list[Layout],
    read: Reader,
    readings: Readings,
    batched: bool,
    stateless: bool,
    widened: bool,
) -> Trace:
    assembler = recorder.assembler
    recorder.spare, paths = assembler.inputs[1], 0

    def run() -> Array:
        arguments = [
            _symbols(recorder, layout, registers, batched, widened or layout is not layouts[0])
            for layout, registers in zip(layouts, assembler.inputs[::2], strict=False)
        ]
        try:
            world = Isolation(recorder, readings, symbolic=True)
            result = world.of(function)(*arguments)
            if stateless and world.has_stored():
                recorder.refuse(_STORES)
            rows = read(
                result, 1, lambda v: lifted(recorder, v) if holds_symbols(v) else np.asarray(v)
            )
            return np.append(lifted(recorder, rows).registers, recorder.valid)
        except (Exception, SystemExit) as error:  # a branch that never occurs may be a last resort
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            reason = f"on symbols it raised {type(error).__name__}: {error}"
            raise Refusal(reason, users_line(frames)) from None
        finally:
            if recorder.refusal is not None:
                raise recorder.refusal

    def explore(forced: list[bool]) -> Array:
        """Return the results where the first branches go as `forced` says."""
        nonlocal paths
        if (paths := paths + 1) > MAX_PATHS:
            reason = f"it has more than {MAX_PATHS} paths through its branches; use np.where"
            raise Refusal(reason, recorder.last_branch)
        recorder.begin(forced)
        results = run()
        conditions, answers = list(recorder.branches), list(recorder.branches.values())
        for at in reversed(range(len(forced), len(conditions))):
            others = explore([*answers[:at], False])
            if others.shape != results.shape:
                raise Refusal("the size of its result depends on a branch", recorder.last_branch)
            results = recorder.where(conditions[at], results, others)
        return results

    results = explore([]).tolist()
    tape = assembler.tape(results + [each for vector, _ in recorder.layers for each in vector])
    matrices = [matrix for _, matrix in recorder.layers]
    readings.traced(
        tape.code.tobytes(), tape.registers.tobytes(), *map(np.ndarray.tobytes, matrices)
    )
    return Trace(tape, len(results) - 1, matrices)


def _symbols(
    recorder: Recorder, layout: Layout, registers: list[int], batched: bool, wide: bool
) -> Any:
    """Return a value of the space, or a batch of one."""
    leaves = []
    for path, leaf in layout.leaves.items():
        if np.dtype(leaf.dtype).kind == "f":
            dtype: Any = leaf.dtype if recorder.narrow and not wide else np.float64
        else:
            dtype = np.int64 if wide else leaf.dtype
        shape = (1,) * batched + (leaf.shape or ())
        own = np.reshape(registers[layout.columns[path]], shape)
        if recorder.nearly and dtype == np.float32:
            own = Traced(recorder, own).astype(dtype).registers
        leaves.append(value := Traced(recorder, own, dtype))
        if isinstance(leaf, Discrete) and not batched:
            leaves[-1] = value.item()
        elif not shape and value.dtype.kind != "f":  # a row of a batch has a Python int here
            value.python = None
    return from_leaves(layout.space, iter(leaves))


def samples(layout: Layout, generator: np.random.Generator, count: int = _SAMPLES) -> Array:
    """Return rows of a space: across its bounds, and at several scales near zero."""
    low, high = layout.bounds
    shape = count, layout.size
    near = generator.normal(size=shape) * 10.0 ** generator.integers(-2, 2, (count, 1))
    bounded = np.maximum(abs(low), abs(high)) < 1e30
    start, width = np.where(bounded, low, 0.0), np.where(bounded, high, 0.0)
    across = start + generator.random(shape) * (width - start)
    inside = (low <= near) & (near <= high) & (np.arange(count) % 2 == 1)[:, None]
    rows = np.where(bounded & ~inside, across, near).clip(low, high)
    return np.where(layout.real, rows, np.rint(rows))


def _check(
    traced: Trace,
    function: Any,
    layouts: list[Layout],
    read: Reader,
    batched: bool,
    static: bool,
    narrow: bool,
    agreement: float,
) -> None:
    generator = np.random.default_rng(0)
    rows = [samples(layout, generator) for layout in layouts]
    seen = layouts[0]

    def observed(rows: Array) -> Any:
        batch = seen.unflatten(rows)
        pairs = zip(seen.split(batch), seen.leaves.values(), strict=True)
        return from_leaves(seen.space, (x.astype(to.dtype) for x, to in pairs)) if narrow else batch

    rows[0] = seen.flatten(observed(rows[0]))
    whole = tape_of(traced.unguarded, *traced.sizes)
    outputs = whole(rows[0], NO_EXTRA, rows[1] if rows[1:] else NO_EXTRA)
    found, holds = outputs[:, :-1], outputs[:, -1] != 0
    recorder = Recorder(Assembler())
    real = function if static else Isolation(recorder, Readings(), symbolic=False).of(function)

    def answers(index: Array) -> Array | None:
        arguments = [
            observed(rows[0][index]),
            *(each.unflatten(rows[1][index]) for each in layouts[1:]),
        ]
        try:
            result = real(*(arguments if batched else (trees.row(each, 0) for each in arguments)))
            return np.array(read(result, len(index), np.asarray), np.float64)
        except (Exception, SystemExit):  # it may fail on made-up values that never occur
            return None

    every = np.flatnonzero(holds)
    groups = [(every, together)] if batched and (together := answers(every)) is not None else []
    groups = groups or [(i, one) for i in every[:, None] if (one := answers(i)) is not None]
    if recorder.refusal is not None:
        raise recorder.refusal
    if sum(len(index) for index, _ in groups) < _SAMPLES // 8:
        raise Refusal("it failed on nearly all the samples that its trace was to be checked on")
    usual = np.median(np.where(np.isfinite(found), abs(found), 0.0), axis=0)
    for index, expected in groups:
        got = found[index]
        if expected.shape != got.shape:
            raise Refusal("the size of its result varies")
        near = (abs(got - expected) <= agreement * (usual + abs(got))) & np.isfinite(got)
        wrong = ~(near | (got == expected) | (np.isnan(got) & np.isnan(expected)))
        for row, column in np.argwhere(wrong)[:1].tolist():
            raise Refusal(
                f"its trace gave {got[row, column]:.9g} where it gave {expected[row, column]:.9g}; "
                "it may keep state, or mix the rows of a batch"
            )
