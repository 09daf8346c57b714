"""Linear constraints on a continuous action."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numba
import numba.extending
import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Context, LinearConstraint
from shieldkit.constraint import StepGraphs
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import BoxActions, Observations
from shieldkit.spaces.layout import Layout
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.reports import Compilation
from shieldkit.tracing.upkeep import TURNED_OFF, Stop, Untraceable, Upkeep
from shieldkit.tracing.variants import Variants

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit.tracing.traces import Trace

_ONE_CALL = Stop("it is called once in a decision to verify, which only static=True can spare")
_NOTHING = np.zeros((1, 0))


class Halfspaces(LinearConstraint, ReadOnly):
    """Requires `G @ action <= h`, where G and h are fixed or depend on the observation.

    Write `Halfspaces(G, h)` for fixed rows, or `Halfspaces(fn)` for rows that change. The action
    counts as a flat vector of n numbers. A row whose h is +inf is off.

    Args:
        fn: G, of shape [m, n]. Or a function from a batch of B observations to G [B, m, n] and
            h [B, m], either of which may leave out B. It may be compiled with numba. A plain
            function gets tensors when the shield is given tensors.
        h: The right-hand sides [m] of a fixed G.
        name: The constraint's name in decisions and logs.
        static: Promises that `fn` depends on the observation alone. Its graph then takes its place.
        trace: False keeps `fn` from being traced.

    Examples:
        The two thrusts must add up to at least 1.5.

        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> from shieldkit_plugins import Halfspaces
        >>> thrust = Halfspaces([[-1, -1]], [-1.5], name="thrust")
        >>> shield = sk.Shield(Box(-1, 1, (2,)), Box(-1, 1, (2,)), [thrust])
        >>> shield.filter([0, 0], [1.0, -1.0]).action.tolist()
        [1.0, 0.5]
    """

    _actions: Any

    def __init__(
        self,
        fn: Callable[[Any], tuple[ArrayLike, ArrayLike]] | ArrayLike,
        h: ArrayLike | None = None,
        *,
        name: str = "halfspaces",
        static: bool = False,
        trace: bool = True,
    ) -> None:
        self.name = name
        self._function = fn if callable(fn) else None
        self._observations: Observations | None = None
        self._traced: Upkeep[Variants[_Rows]] | None = None
        check = OptionChecks("constraint", name)
        self.static = check.flag("static", static) or not callable(fn)
        self.trace = check.flag("trace", trace)
        self.on_device = callable(fn) and not numba.extending.is_jitted(fn)
        if callable(fn) != (h is None):
            raise ConfigError(f"constraint {name!r} needs either a function, or both G and h")
        if not callable(fn):
            self._fixed = _fixed_rows(name, fn, h)

    def bind(self, context: Context) -> Halfspaces:
        box = context.actions
        if self._function is None and isinstance(box, BoxActions):
            width = self._fixed[0].shape[1]
            if width != box.size:
                raise ConfigError(
                    f"constraint {self.name!r}: G has {width} columns, but an action has "
                    f"{box.size} elements"
                )
        bound = object.__new__(type(self))
        state = self.__dict__ | {"_observations": context.observations, "_actions": box}
        if self._function is not None and isinstance(box, BoxActions):
            off = TURNED_OFF if not self.trace else None if self.static else _ONE_CALL
            build = partial(_variants, self._function, context.observations, box.size)
            state["_traced"] = traced = Upkeep(["function"], build, off)
            state["on_device"] = self.on_device and traced.current() is None
        bound.__setstate__(state)
        return bound

    def halfspaces(self, observations: Any) -> tuple[ArrayLike, ArrayLike]:
        if self._function is None:
            return self._fixed
        variants = self._traced and self._traced.built
        return ((variants and variants.pick(observations)) or self._function)(observations)

    def step_graphs(self) -> StepGraphs:
        from shieldkit.tracing.traces import graph_of  # loads CasADi

        assert self._observations is not None
        width, function = self._actions.size, self._function
        if function is not None and not self.trace:
            raise Untraceable({"function": TURNED_OFF})
        traced, defines, rounds = None, self.static, False
        if function is not None:
            tracing = partial(
                _traced, function, self._observations, width, Readings(), defines, False
            )
            variants = Variants(self._observations.space, tracing, lambda trace: trace)
            traced, defines = variants.own or variants.wide, defines and not variants.stop
            rounds = self.static and variants.own is not variants.wide

        def costs(traced: Trace | None, observation: Any, action: Any) -> Any:
            if not traced:
                normals, offsets = self._fixed
            else:
                both, count = traced(observation), traced.count // (width + 1)
                normals, offsets = both[:-count].reshape(count, width), both[-count:]
            # Summed in the order of the kernel's own loop, which gives the same roundings.
            return sum((normals[:, at] * action[at] for at in range(width)), -0.0) - offsets

        def rounded() -> Graph:
            return graph_of(partial(costs, tracing(True, nearly=True)), *sizes)

        sizes = Layout(self._observations.space).size, width
        graph = graph_of(partial(costs, traced), *sizes)
        return StepGraphs(graph, defines=defines, rounded=rounded if rounds else None)

    def compilations(self) -> list[Compilation]:
        return [] if self._traced is None else self._traced.reports(self.name, True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        function: Any = self._function
        if numba.extending.is_jitted(function) and self._observations is not None:
            _compile(function, self._observations)


class _Rows:
    """A traced function of the user's. Where its trace does not hold, h is NaN."""

    def __init__(self, observations: Observations, width: int, traced: Trace) -> None:
        from shieldkit.tracing.traces import tape_of  # loads CasADi

        self._layout, self._tape = Layout(observations.space), tape_of(traced, *traced.sizes)
        count = traced.count // (width + 1)
        self._cut, self._shape = count * width, (-1, count, width)

    def __call__(self, observations: Any) -> tuple[Any, Any]:
        if not (self._layout.flat and observations.dtype == np.float64):
            observations = self._layout.flatten(observations)
        both = self._tape(np.ascontiguousarray(observations), _NOTHING, _NOTHING)
        return both[:, : self._cut].reshape(self._shape), both[:, self._cut :]


def _variants(
    function: Any, observations: Observations, width: int, readings: Readings
) -> Variants[_Rows]:
    tracing = partial(_traced, function, observations, width, readings, True, True)
    variants = Variants(observations.space, tracing, partial(_Rows, observations, width))
    if variants.stop is not None:
        raise Untraceable({"function": variants.stop})
    return variants


def _traced(
    function: Any,
    observations: Observations,
    width: int,
    readings: Readings,
    static: bool,
    layers: bool,
    narrow: bool,
    nearly: bool = False,
) -> Trace:
    """Return the trace of the user's function. Its results are G, row after row, and then h."""
    from shieldkit.tracing.tracer import trace  # loads CasADi

    def read(result: Any, size: int, as_array: Callable[[Any], Any]) -> Any:
        normals, offsets = map(as_array, result)
        count = offsets.shape[-1]
        if not count or normals.shape[-2:] != (count, width):
            raise ValueError(f"expected G of shape ({size}, {count}, {width})")
        normals = np.broadcast_to(normals, (size, count, width)).reshape(size, -1)
        parts = normals, np.broadcast_to(offsets, (size, count))
        return np.hstack([part.astype(float) for part in parts])

    options = {"batched": True, "static": static, "layers": layers, "narrow": narrow}
    return trace(
        "function", function, [observations.space], read, readings, nearly=nearly, **options
    )


def _compile(function: Any, observations: Observations) -> None:
    """Compile for the batches that a shield passes, without running the function."""
    space = observations.space
    if space.shape is None:
        return
    dtypes = {np.dtype(space.dtype)}
    if np.issubdtype(space.dtype, np.floating):
        dtypes.add(np.dtype(np.float64))
    for dtype in dtypes:
        with suppress(RuntimeError):  # it is closed to all but signatures of the user's choice
            function.compile((numba.typeof(np.zeros((1, *space.shape), dtype)),))


def _fixed_rows(name: str, normals: Any, offsets: Any) -> tuple[Any, Any]:
    check = OptionChecks("constraint", name)
    normals = np.atleast_2d(check.numbers("G", normals, "finite numbers", np.isfinite))
    offsets = np.atleast_1d(check.numbers("h", offsets, "numbers, and not NaN", np.isreal))
    if normals.ndim != 2 or offsets.shape != normals.shape[:1]:
        raise ConfigError(
            f"constraint {name!r} needs G [m, n] and h [m]; received shapes {normals.shape} and "
            f"{offsets.shape}"
        )
    return normals, offsets
