"""The exact projection as a differentiable torch module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from shieldkit.errors import ConfigError, InvalidInput, NoSafeAction, NotANumber
from shieldkit.spaces.numbers import numbers
from shieldkit.spaces.tensors import moved
from shieldkit.spaces.trees import Array
from shieldkit_plugins import qp

_DTYPES: dict[torch.dtype, type[np.floating[Any]]] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
}
_ERRORS = {qp.BAD_TARGET: NotANumber, qp.BAD_CONSTRAINT: NotANumber, qp.BAD_METRIC: InvalidInput}
_AXES = 2, 3, 2, 3  # of a batch's proposals, G, h and metric
# Active normals of unit length count as dependent below this singular value.
_RANK_TOLERANCE = 1e-12


class Projection(torch.nn.Module):
    """The nearest action under linear constraints, as a layer with gradients for every tensor.

    It minimises `½ (a - proposal)ᵀ M (a - proposal)` subject to `G a <= h` and `low <= a <= high`.

    Gradients come from the constraints that are active. Where those change, the projection has a
    kink, and a row with a zero multiplier counts as inactive. With dependent active rows, the
    gradients for `G` and `h` are not unique, and a finite one is returned. There are no second
    derivatives.

    Both passes run on the CPU in float64, so a GPU gains nothing. The first `Projection` after
    installation waits while numba compiles the solver.

    Args:
        low: The lower bounds, as a number or an array [n]. They get no gradient.
        high: The upper bounds.
        equal: Booleans [m] that mark the rows which mean `G a = h`. Those hold to rounding.

    Examples:
        >>> import torch
        >>> from shieldkit_adapters.torch import Projection
        >>> project = Projection(low=-1.0, high=1.0)
        >>> project(torch.tensor([1.0, -1.0]), G=[[-1.0, -1.0]], h=[-1.5])
        tensor([1.0000, 0.5000])
    """

    def __init__(
        self, low: ArrayLike = -np.inf, high: ArrayLike = np.inf, equal: ArrayLike | None = None
    ) -> None:
        super().__init__()
        self.low, self.high = _float64("low", low), _float64("high", high)
        self.equal = None if equal is None else np.array(equal)
        shapes = {self.low.shape, self.high.shape} - {()}
        if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            raise ConfigError(
                "Projection expects low and high to be numbers or arrays [n], "
                f"received shapes {list(self.low.shape)} and {list(self.high.shape)}"
            )
        if not (self.low <= self.high).all():
            raise ConfigError(f"Projection expects low <= high, received {low!r} and {high!r}")
        if self.equal is not None and (self.equal.dtype != bool or self.equal.ndim != 1):
            raise ConfigError(f"Projection expects equal to be booleans [m], received {equal!r}")
        qp.warm(np.float32)
        qp.warm(np.float64)

    def forward(
        self,
        proposal: Tensor,
        G: Tensor | ArrayLike,
        h: Tensor | ArrayLike,
        metric: Tensor | ArrayLike | None = None,
    ) -> Tensor:
        """Return the projection, with the shape, dtype and device of `proposal`.

        The result satisfies the bounds and `G @ float64(a) <= h` with no tolerance.

        Args:
            proposal: [n] or [B, n], float32 or float64.
            G: The rows, [m, n] or [B, m, n].
            h: Their limits, [m] or [B, m]. +inf turns a row off.
            metric: M, [n, n] with an optional leading B. Its symmetric part is used, and must be
                positive definite. The default is the identity.

        Raises:
            NoSafeAction: A row of the batch has no safe action.
            NotANumber: The proposal or G is not finite, or h holds NaN.
            InvalidInput: A shape or dtype is wrong, or the metric is not positive definite.
        """
        if not isinstance(proposal, Tensor) or proposal.dtype not in _DTYPES:
            received = proposal.dtype if isinstance(proposal, Tensor) else type(proposal).__name__
            raise InvalidInput(
                f"Projection expects a float32 or float64 tensor as proposal, received {received}"
            )
        if proposal.ndim not in (1, 2):
            raise _wrong_shape("proposal", "[n] or [B, n]", proposal.shape)
        batch, n = (1, *proposal.shape)[-2:]
        rows = _as_tensor("G", G)
        if rows.ndim not in (2, 3):
            raise _wrong_shape("G", f"[m, {n}] or [{batch}, m, {n}]", rows.shape)
        m = rows.shape[-2]
        inputs = [proposal, _checked("G", rows, batch, (m, n))]
        inputs.append(_checked("h", _as_tensor("h", h), batch, (m,)))
        if metric is not None:
            inputs.append(_checked("metric", _as_tensor("metric", metric), batch, (n, n)))
        equal = np.zeros(m, bool) if self.equal is None else self.equal
        if equal.shape != (m,):
            raise _wrong_shape("equal", f"[{m}]", equal.shape)
        dtype = _DTYPES[proposal.dtype]
        fixed = equal, *_inward(self.low, self.high, n, dtype), dtype
        actions: Tensor = _Project.apply(fixed, *inputs)  # type: ignore[no-untyped-call]
        return actions

    def extra_repr(self) -> str:
        return f"low={self.low}, high={self.high}, equal={self.equal}"


class _Project(torch.autograd.Function):
    """The projection, solved in NumPy and differentiated through its KKT conditions.

    With the active rows A, the solution and its multipliers u satisfy M (a - t) + A'u = 0 and
    A a = h. For an incoming gradient g, solve M d + A'w = g with A d = 0. The gradients are then
    M d for t, w for h, -(w a' + u d') for A, and -d (a - t)' for M.
    """

    @staticmethod
    def forward(ctx: Any, fixed: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        """`inputs` are the proposal, G, h and perhaps the metric, with or without a batch axis."""
        equal, low, high, dtype = fixed
        ctx.inputs = [(tensor.device, tensor.dtype) for tensor in inputs]
        copies = (np.array(moved(tensor, None), np.float64, order="C") for tensor in inputs)
        arrays = zip(copies, _AXES, strict=False)
        points, rows, levels, *metric = (a if a.ndim == axes else a[None] for a, axes in arrays)
        metrics = _symmetric(metric[0]) if metric else np.empty((0, len(low), len(low)))
        (batch, n), m = points.shape, len(equal)
        actions, multipliers = np.empty((batch, n), dtype), np.empty((batch, m + n))
        status = np.empty(batch, np.int8)
        if qp.project(
            rows, levels, equal, low, high, points, metrics, actions, multipliers, status
        ):
            failed = np.flatnonzero(status)
            code = int(status[failed[0]])
            raise _ERRORS.get(code, NoSafeAction)(
                f"Projection failed on {len(failed)} of {batch} proposals, "
                f"first on row {failed[0]}: {qp.EXPLANATIONS[code]}"
            )
        # An equality binds even where it takes no force to hold it.
        active = multipliers != 0
        active[:, :m] |= equal & np.isfinite(levels)
        active[:, m:] |= low == high
        # The saved action is a copy, so that the caller may edit the result in place.
        solution = actions.astype(np.float64), multipliers[:, :m, None], active
        ctx.saved = points, rows, metrics, *solution
        return torch.from_numpy(actions.reshape(inputs[0].shape)).to(inputs[0].device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        points, rows, metrics, actions, multipliers, active = ctx.saved
        incoming = gradient.cpu().double().reshape(*points.shape, 1)
        direction, forces = _adjoint(rows, metrics, active, incoming)
        host = torch.from_numpy
        formulas: tuple[Callable[[], Tensor], ...] = (
            lambda: (host(metrics) @ direction if len(metrics) else direction)[..., 0],
            lambda: -(forces * host(actions[:, None]) + host(multipliers) * direction.mT),
            lambda: forces[..., 0],
            lambda: _symmetric(direction * host((points - actions)[:, None])),
        )
        # Autograd sums these over the batch for the inputs that the batch shares.
        each = zip(formulas, ctx.inputs, ctx.needs_input_grad[1:], strict=False)
        return None, *(f().to(dtype).to(device) if on else None for f, (device, dtype), on in each)


def _adjoint(G: Array, metric: Array, active: Array, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return d [B, n, 1] and w [B, m, 1] with M d + A'w = gradient and A d = 0.

    Dependent active rows leave w undetermined, and the pseudo-inverse spreads it among them. The
    rows are scaled to unit length first, so that their units do not decide the rank. NumPy is
    quicker at small matrices, but only torch touches the gradient, which `vmap` may have batched.
    """
    (batch, n, _), m, host = gradient.shape, G.shape[1], torch.from_numpy
    most = int(active.sum(1).max(initial=1))
    row, chosen = np.arange(batch)[:, None], (~active).argsort(1, "stable")[:, :most]
    held = active[row, chosen]
    every = np.concatenate([G, np.eye(n)[None].repeat(len(G), 0)], 1)
    normals = (every[row % max(len(G), 1), chosen] * held[..., None]).swapaxes(1, 2)
    if len(metric):
        whiten = np.linalg.inv(np.linalg.cholesky(metric))
        normals, gradient = whiten @ normals, host(whiten) @ gradient
    lengths = np.abs(normals).max(1, keepdims=True)
    lengths[lengths == 0] = 1.0
    normals = normals / lengths
    shares = host(np.linalg.pinv(normals, _RANK_TOLERANCE)) @ gradient
    rest = gradient - host(normals) @ shares
    spread = np.zeros((batch, m + n, most))
    spread[row, chosen, np.arange(most)] = held / lengths[:, 0]
    return host(whiten).mT @ rest if len(metric) else rest, host(spread[:, :m]) @ shares


def _symmetric(matrices: Any) -> Any:
    return (matrices + matrices.mT) / 2


def _wrong_shape(name: str, expected: str, received: tuple[int, ...]) -> InvalidInput:
    return InvalidInput(f"Projection expects {name} of shape {expected}, received {list(received)}")


def _float64(name: str, value: ArrayLike) -> NDArray[np.float64]:
    return numbers(value, None, f"Projection's {name}").astype(np.float64)


def _as_tensor(name: str, value: Tensor | ArrayLike) -> Tensor:
    """Return a float tensor. Anything else becomes float64, where float32 could round it."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    return torch.from_numpy(_float64(name, value))


def _checked(name: str, tensor: Tensor, batch: int, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape not in (shape, (1, *shape), (batch, *shape)):
        raise _wrong_shape(name, f"{list(shape)} or {[batch, *shape]}", tensor.shape)
    return tensor


def _inward(low: Array, high: Array, n: int, dtype: type[np.floating[Any]]) -> tuple[Array, Array]:
    """Return the widest bounds [n] that are numbers of `dtype` and lie within these."""
    for name, bound in (("low", low), ("high", high)):
        if bound.shape not in ((), (n,)):
            raise _wrong_shape(name, f"[] or [{n}]", bound.shape)
    floors = np.empty((2, n))
    floors[0], floors[1] = low, -high
    with np.errstate(over="ignore"):
        nearest = floors.astype(dtype)
        floors[:] = np.where(nearest < floors, np.nextafter(nearest, dtype(np.inf)), nearest)
    return floors[0], -floors[1]
