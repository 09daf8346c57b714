"""The exact projection as a differentiable torch module."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from shieldkit.errors import ConfigError, InvalidInput, NoSafeAction, NotANumber
from shieldkit.spaces.numbers import numbers
from shieldkit_plugins import qp

_DTYPES: dict[torch.dtype, type[np.floating[Any]]] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
}
_ERRORS = {qp.BAD_TARGET: NotANumber, qp.BAD_CONSTRAINT: NotANumber, qp.BAD_METRIC: InvalidInput}
# Active normals of unit length count as dependent below this singular value.
_RANK_TOLERANCE = 1e-12


class Projection(torch.nn.Module):
    """The nearest action under linear constraints, with gradients for every tensor given.

    Minimises 1/2 (a - proposal)' M (a - proposal) subject to G a <= h and low <= a <= high.

    Args:
        low, high: The bounds, as numbers or arrays [n]. They are constants.
        equal: Booleans [m] that mark the rows which mean G a = h.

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
            G, h: [m, n] and [m], each with an optional leading B. h = +inf turns a row off.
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
        targets = torch.atleast_2d(proposal)
        batch, n = targets.shape
        rows = _as_tensor("G", G)
        if rows.ndim not in (2, 3):
            raise _wrong_shape("G", f"[m, {n}] or [{batch}, m, {n}]", rows.shape)
        m = rows.shape[-2]
        inputs = [
            targets,
            _batched("G", rows, batch, (m, n)),
            _batched("h", _as_tensor("h", h), batch, (m,)),
            targets.new_empty((0, n, n))
            if metric is None
            else _batched("metric", _as_tensor("metric", metric), batch, (n, n)),
        ]
        equal = np.zeros(m, bool) if self.equal is None else self.equal
        if equal.shape != (m,):
            raise _wrong_shape("equal", f"[{m}]", equal.shape)
        dtype = _DTYPES[proposal.dtype]
        low, high = _inward("low", self.low, n, dtype), -_inward("high", -self.high, n, dtype)
        targets, rows, levels, metrics = _to_host(inputs)
        actions: Tensor = _Project.apply(  # type: ignore[no-untyped-call]
            targets, rows, levels, (metrics + metrics.mT) / 2, equal, low, high, dtype
        )
        return actions.to(proposal.device).reshape(proposal.shape)

    def extra_repr(self) -> str:
        return f"low={self.low}, high={self.high}, equal={self.equal}"


class _Project(torch.autograd.Function):
    """The projection of float64 host tensors, differentiated through its KKT conditions.

    With the active rows A, the solution and its multipliers u satisfy M (a - t) + A'u = 0 and
    A a = h. For an incoming gradient g, solve M d + A'w = g with A d = 0. The gradients are then
    M d for t, w for h, -(w a' + u d') for A, and -d (a - t)' for M.
    """

    @staticmethod
    def forward(
        ctx: Any,
        targets: Tensor,
        G: Tensor,
        h: Tensor,
        metric: Tensor,
        equal: NDArray[np.bool_],
        low: NDArray[np.float64],
        high: NDArray[np.float64],
        dtype: type[np.floating[Any]],
    ) -> Tensor:
        points, rows, levels, metrics = (
            tensor.detach().contiguous().numpy() for tensor in (targets, G, h, metric)
        )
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
        saved = actions.astype(np.float64), multipliers[:, :m], active
        ctx.save_for_backward(targets, G, metric, *map(torch.from_numpy, saved))
        return torch.from_numpy(actions)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        targets, G, metric, actions, multipliers, active = ctx.saved_tensors
        direction, forces = _adjoint(G, metric, active, gradient.double())
        forces = forces[:, : G.shape[1]]
        wants_G, wants_h, wants_metric = ctx.needs_input_grad[1:4]
        has_metric = len(metric) > 0
        # Autograd sums these over the batch for the inputs that the batch shares.
        return (
            (metric @ direction[..., None])[..., 0] if has_metric else direction,
            -(_outer(forces, actions) + _outer(multipliers, direction)) if wants_G else None,
            forces if wants_h else None,
            _outer(direction, targets - actions) if wants_metric and has_metric else None,
            *(None,) * 4,
        )


def _adjoint(G: Tensor, metric: Tensor, active: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return d [B, n] and w [B, m + n] with M d + A'w = gradient and A d = 0.

    Dependent active rows leave w undetermined, and the pseudo-inverse spreads it among them. The
    rows are scaled to unit length first, so that their units do not decide the rank.
    """
    batch, n = gradient.shape
    forces = gradient.new_zeros(active.shape)
    if batch == 0:
        return gradient, forces
    most = max(int(active.sum(1).max()), 1)
    chosen = active.to(torch.uint8).topk(most, dim=1).indices
    normals = torch.cat([G, torch.eye(n, dtype=G.dtype, device=G.device).expand(len(G), n, n)], 1)
    normals = normals.expand(batch, -1, n).take_along_dim(chosen[..., None], 1)
    normals = (normals * active.gather(1, chosen)[..., None]).mT
    rest = gradient[..., None]
    if len(metric):
        lower = torch.linalg.cholesky(metric)
        normals = torch.linalg.solve_triangular(lower, normals, upper=False)
        rest = torch.linalg.solve_triangular(lower, rest, upper=False)
    lengths = normals.abs().amax(1, keepdim=True)
    lengths = torch.where(lengths > 0, lengths, 1.0)
    normals = normals / lengths
    shares = torch.linalg.pinv(normals, rtol=_RANK_TOLERANCE) @ rest
    rest = rest - normals @ shares
    if len(metric):
        rest = torch.linalg.solve_triangular(lower.mT, rest, upper=True)
    return rest[..., 0], forces.scatter(1, chosen, (shares / lengths.mT)[..., 0]) * active


def _outer(x: Tensor, y: Tensor) -> Tensor:
    return x[:, :, None] * y[:, None, :]


def _wrong_shape(name: str, expected: str, received: tuple[int, ...]) -> InvalidInput:
    return InvalidInput(f"Projection expects {name} of shape {expected}, received {list(received)}")


def _float64(name: str, value: ArrayLike) -> NDArray[np.float64]:
    return numbers(value, None, f"Projection's {name}").astype(np.float64)


def _as_tensor(name: str, value: Tensor | ArrayLike) -> Tensor:
    """Return a float tensor. Anything else becomes float64, where float32 could round it."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    return torch.from_numpy(_float64(name, value))


def _batched(name: str, tensor: Tensor, batch: int, shape: tuple[int, ...]) -> Tensor:
    """Return `tensor` with a leading 1 or `batch` before `shape`."""
    if tensor.shape not in (shape, (1, *shape), (batch, *shape)):
        raise _wrong_shape(name, f"{list(shape)} or {[batch, *shape]}", tensor.shape)
    return tensor[None] if tensor.shape == shape else tensor


def _inward(
    name: str, bound: NDArray[np.float64], n: int, dtype: type[np.floating[Any]]
) -> NDArray[np.float64]:
    """Return the least numbers of `dtype` [n] that are not below `bound`."""
    if bound.shape not in ((), (n,)):
        raise _wrong_shape(name, f"[] or [{n}]", bound.shape)
    with np.errstate(over="ignore"):
        nearest = np.full(n, bound).astype(dtype)
        above = np.nextafter(nearest, dtype(np.inf))
    return np.where(nearest < bound, above, nearest).astype(np.float64)


def _to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors in float64 on the CPU.

    One copy moves all that are on the first one's device, as does one backward.
    """
    device = tensors[0].device
    together = [tensor for tensor in tensors if tensor.device == device]
    flat = torch.cat([tensor.reshape(-1) for tensor in together]).cpu().double()
    parts = iter(flat.split([tensor.numel() for tensor in together]))
    moved = []
    for tensor in tensors:
        part = next(parts).view(tensor.shape) if tensor.device == device else tensor.cpu().double()
        moved.append(part if tensor.requires_grad else part.detach())
    return moved
