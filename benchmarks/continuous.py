"""`filter` and `filter_batch` on a Box, verification included, beside cbfpy and DAQP."""

import os

# The settings that cbfpy recommends for a CPU. They must be in place before JAX loads.
os.environ |= {
    "JAX_ENABLE_X64": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "OPENBLAS_NUM_THREADS": "1",
}

import cbfpy
import daqp
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import shieldkit as sk
from benchmarks.point_mass_job import numba_rows, numpy_rows, visited
from benchmarks.timing import latencies, machine, side_by_side, target
from shieldkit.envs.point_mass import CENTRES, RADIUS, WALL
from shieldkit_plugins import Halfspaces

BATCH = 4096


class PointMassBarriers(cbfpy.CBFConfig):
    def __init__(self):
        super().__init__(n=4, m=2, u_min=-np.ones(2), u_max=np.ones(2), backend="elastiqp")

    def f(self, z):
        return jnp.concatenate([z[2:], jnp.zeros(2)])

    def g(self, z):
        return jnp.vstack([jnp.zeros((2, 2)), jnp.eye(2)])

    def h_2(self, z):
        discs = jnp.sum((z[:2] - CENTRES) ** 2, axis=1) - RADIUS**2
        return jnp.concatenate([discs, WALL - z[:2], WALL + z[:2]])


def point_mass():
    env = gym.make("shieldkit/PointMass-v0")
    states, proposals, crashes = visited(BATCH)
    peer = cbfpy.CBF.from_config(PointMassBarriers())
    shields = {
        name: sk.Shield(env.observation_space, env.action_space, [constraint])
        for name, constraint in (
            ("numba rows", Halfspaces(numba_rows)),
            ("static NumPy rows", Halfspaces(numpy_rows, static=True)),
            ("NumPy rows", Halfspaces(numpy_rows)),
        )
    }
    vmapped = jax.jit(jax.vmap(peer.safety_filter))
    theirs = np.asarray(vmapped(states, proposals))
    for name, shield in shields.items():
        decisions = shield.filter_batch(states, proposals)
        print(
            f"Point mass, {name}: {(decisions.status != 0).mean():.0%} corrected, {crashes} "
            f"crashes, actions within {np.abs(decisions.action - theirs).max():.1e} of cbfpy's"
        )

    calls = {name: shield.filter for name, shield in shields.items()}
    calls["cbfpy"] = lambda state, proposal: np.asarray(peer.safety_filter(state, proposal))
    corrected = np.flatnonzero(decisions.status)[::2]
    times = latencies(calls, [(states[row], proposals[row]) for row in corrected], rounds=9)
    theirs, _, their_p99 = times["cbfpy"]
    for name, least in ("numba rows", 2), ("static NumPy rows", 2), ("NumPy rows", 1):
        ours, _, p99 = times[name]
        beside = f"{ours:.1f} and {theirs:.1f} µs; p99 {p99:.0f} and {their_p99:.0f}"
        label = f"Point mass, one correction, {name}, beside cbfpy"
        target(label, theirs / ours, "x", at_least=least, beside=beside)

    jobs = {name: lambda s=s: s.filter_batch(states, proposals) for name, s in shields.items()}
    jobs["cbfpy"] = lambda: np.asarray(vmapped(states, proposals))
    seconds = side_by_side(jobs, rounds=15)
    rates = {name: BATCH / taken / 1e3 for name, taken in seconds.items()}
    for name in shields:
        label = f"Point mass, {BATCH:,} states, {name}, beside cbfpy"
        beside = f"{rates[name]:,.0f} and {rates['cbfpy']:,.0f} k/s"
        target(label, rates[name] / rates["cbfpy"], "x", at_least=10, beside=beside)


def projection(n, m, least):
    generator = np.random.default_rng([n, m])
    normals = generator.normal(size=(BATCH, m, n))
    inside = generator.uniform(-0.5, 0.5, (BATCH, n))
    offsets = np.einsum("bmn,bn->bm", normals, inside) + generator.uniform(0.1, 1, (BATCH, m))
    proposals = generator.uniform(-1, 1, (BATCH, n))
    rows = np.arange(BATCH)
    box = gym.spaces.Box(-1, 1, (n,), np.float64)
    shield = sk.Shield(gym.spaces.Discrete(BATCH), box, [Halfspaces(lambda _: (normals, offsets))])

    # Everything that DAQP needs is laid out beforehand.
    uppers = np.hstack([np.ones((BATCH, n)), offsets])
    problems = list(zip(-proposals, normals, uppers, strict=True))
    hessian, sense = np.eye(n), np.zeros(n + m, np.intc)
    lower = np.concatenate([-np.ones(n), np.full(m, -1e30)])

    def peer():
        return [daqp.solve(hessian, f, g, upper, lower, sense)[0] for f, g, upper in problems]

    decisions = shield.filter_batch(rows, proposals)
    gap = np.abs(decisions.action - peer()).max()
    seconds = side_by_side({"ours": lambda: shield.filter_batch(rows, proposals), "daqp": peer})
    ours, theirs = (seconds[name] / BATCH * 1e6 for name in ("ours", "daqp"))
    beside = f"{ours:.2f} and {theirs:.1f} µs; answers within {gap:.0e}"
    label = f"Projection of {n} actions on {m} rows, batched, beside DAQP"
    target(label, theirs / ours, "x", at_least=least, beside=beside)


if __name__ == "__main__":
    print(machine())
    point_mass()
    for size in ((2, 8, 10), (6, 16, 5), (12, 48, 2)):
        projection(*size)
