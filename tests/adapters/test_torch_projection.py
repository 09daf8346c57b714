import pickle

import numpy as np
import pytest
import torch

from shieldkit.errors import ConfigError, InvalidInput, NoSafeAction, NotANumber
from shieldkit_adapters.torch import Projection


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def random_inputs(batch, m, n, shared=False, dtype=torch.float64, seed=0):
    rng = np.random.default_rng(seed)
    lead = () if shared else (batch,)
    root = rng.normal(size=(*lead, n, n))
    arrays = (
        2 * rng.normal(size=(batch, n)),
        rng.normal(size=(*lead, m, n)),
        rng.uniform(0.1, 1, (*lead, m)),
        root @ root.swapaxes(-1, -2) + np.eye(n),
    )
    return [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]


def test_gradients_worked_by_hand():
    # On x + y <= h from (2, 1): a = t - g (g.t - h) / |g|^2.
    proposal, G, h = leaf([2.0, 1.0]), leaf([[1.0, 1.0]]), leaf([1.0])
    action = Projection()(proposal, G, h)
    action[0].backward()
    assert action.tolist() == [1.0, 0.0]
    assert proposal.grad.tolist() == pytest.approx([0.5, -0.5])
    assert h.grad.tolist() == pytest.approx([0.5])
    assert G.grad[0].tolist() == pytest.approx([-1.0, 0.5])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("with_metric", [False, True])
@pytest.mark.parametrize("equal", [None, [True, False, False, False]])
def test_gradcheck(shared, with_metric, equal):
    inputs = random_inputs(3, 4, 4, shared)[: 4 if with_metric else 3]
    assert torch.autograd.gradcheck(Projection(-1.0, 1.0, equal), inputs)


def test_a_safe_proposal_passes_with_the_identity_as_its_jacobian():
    project, proposal = Projection(-1, 1), torch.tensor([0.3, -0.2])
    assert torch.equal(project(proposal, [[1, 1]], [1]), proposal)
    jacobian = torch.autograd.functional.jacobian(lambda a: project(a, [[1, 1]], [1]), proposal)
    assert torch.equal(jacobian, torch.eye(2))


@pytest.mark.parametrize(
    ("project", "G", "h"),
    [
        (Projection(), [[1, 1, 0], [1, 1, 0], [2, 2, 0], [0, 0, 0]], [1, 1, 2, 0]),
        (Projection(), [[1, 0, 0], [0, 1, 0], [1, 1, 0]], [0, 0, 0]),
        (Projection(), [[1e-9, 0, 0], [0, 1e9, 1e9], [1, 1, 1]], [0, 0, np.inf]),
        (Projection(equal=[True] * 3), [[1, 1, 0], [0, 1, 1], [1, 2, 1]], [1, 1, 2]),
        (Projection(equal=[True]), [[1, -1, 0]], [0.5]),
        (Projection([2, -9, -9], [2, 9, 9]), np.empty((0, 3)), []),
    ],
    ids=["duplicates", "vertex", "scales", "dependent", "already equal", "already fixed"],
)
def test_degenerate_active_sets(project, G, h):
    proposal, rows, levels = leaf([2.0, 1.5, 0.25]), leaf(G), leaf(h)
    assert torch.autograd.gradcheck(lambda a: project(a, G, h), [proposal])
    project(proposal, rows, levels).square().sum().backward()
    assert rows.grad.isfinite().all()
    assert levels.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_result_satisfies_rows_and_bounds_in_its_dtype(dtype):
    proposal, G, h, metric = random_inputs(500, 8, 3, dtype=dtype)
    action = Projection(-0.1, 0.3)(proposal, G, h, metric)
    assert action.dtype == dtype
    assert ((G.double() @ action.double()[..., None])[..., 0] <= h.double()).all()
    assert ((action.double() >= -0.1) & (action.double() <= 0.3)).all()
    action.mul_(2).sum().backward()
    assert all(tensor.grad.dtype == dtype for tensor in (proposal, G, h, metric))


def test_python_numbers_are_not_rounded_to_float32():
    assert 0.1 - 1e-8 < Projection()(torch.ones(1), [[1.0]], [0.1]).item() <= 0.1


def test_integer_tensors_are_not_rounded_to_float32():
    level = 2**24 + 3  # the nearest float32 is above it
    action = Projection()(torch.tensor([1e8]), torch.tensor([[1]]), torch.tensor([level]))
    assert level - 4 < action.item() <= level


def test_empty_batches_and_strided_tensors():
    empty = torch.empty(0, 2, requires_grad=True)
    Projection()(empty, [[1, 1]], [0]).sum().backward()
    assert empty.grad.shape == (0, 2)
    strided = torch.tensor([[1.0, 3.0], [1.0, 1.0]]).T
    assert Projection()(strided, [[1, 1]], [0]).tolist() == [[0, 0], [1, -1]]


def test_an_infeasible_row_is_named():
    h = torch.tensor([[0.0], [0.0], [-3.0], [0.0]])
    with pytest.raises(NoSafeAction, match="1 of 4 proposals, first on row 2: no action"):
        Projection(-1, 1)(torch.zeros(4, 2), [[1, 1]], h)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"proposal": torch.zeros(1, 4, 2)}, InvalidInput, r"\[B, n\], received \[1, 4, 2\]"),
        ({"proposal": torch.zeros(4, 2).half()}, InvalidInput, "received torch.float16"),
        ({"proposal": np.zeros((4, 2))}, InvalidInput, "received ndarray"),
        ({"G": torch.ones(2)}, InvalidInput, r"G of shape \[m, 2\].*received \[2\]"),
        ({"G": torch.ones(3, 5)}, InvalidInput, r"G of shape \[3, 2\].*received \[3, 5\]"),
        ({"h": torch.ones(2, 3)}, InvalidInput, r"\[3\] or \[4, 3\], received \[2, 3\]"),
        ({"G": [[1, 1], [1]]}, InvalidInput, "G must be numbers"),
        ({"metric": torch.eye(3)}, InvalidInput, r"metric of shape \[2, 2\]"),
        ({"metric": -torch.eye(2)}, InvalidInput, "positive definite"),
        ({"proposal": torch.full((4, 2), torch.nan)}, NotANumber, "proposal holds NaN"),
        ({"h": torch.full((3,), torch.nan)}, NotANumber, "holds NaN"),
    ],
)
def test_bad_inputs(change, error, message):
    inputs = {"proposal": torch.zeros(4, 2), "G": torch.ones(3, 2), "h": torch.ones(3)}
    with pytest.raises(error, match=message):
        Projection()(**inputs | change)


@pytest.mark.parametrize("options", [{"low": [0, 0, 0]}, {"equal": [True, False]}])
def test_options_that_do_not_fit_the_inputs(options):
    with pytest.raises(InvalidInput, match=f"{next(iter(options))} of shape"):
        Projection(**options)(torch.zeros(2), [[1, 1]], [1])


@pytest.mark.parametrize(
    "options",
    [{"low": 1, "high": 0}, {"low": np.nan}, {"low": [0], "high": [1, 1]}, {"equal": [0, 1]}],
)
def test_bad_options(options):
    with pytest.raises(ConfigError):
        Projection(**options)


def test_it_pickles():
    project = pickle.loads(pickle.dumps(Projection(-1, 1)))
    assert project(torch.tensor([1.0, -1.0]), [[-1, -1]], [-1.5]).tolist() == [1.0, 0.5]


def test_a_vectorized_jacobian_is_the_plain_one():
    inputs, jacobian = tuple(random_inputs(3, 4, 4)), torch.autograd.functional.jacobian
    project = Projection(-1, 1)
    torch.testing.assert_close(jacobian(project, inputs, vectorize=True), jacobian(project, inputs))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_the_cpu():
    on_cpu = random_inputs(16, 6, 3, dtype=torch.float32)
    on_gpu = [tensor.detach().cuda().requires_grad_() for tensor in on_cpu]
    expected, action = Projection(-1, 1)(*on_cpu), Projection(-1, 1)(*on_gpu)
    assert action.is_cuda
    assert torch.equal(action.cpu(), expected)
    expected.sum().backward()
    action.sum().backward()
    for host, device in zip(on_cpu, on_gpu, strict=True):
        torch.testing.assert_close(device.grad.cpu(), host.grad)
