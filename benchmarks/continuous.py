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
from point_mass_job import numba_rows, numpy_rows, visited
from timing import latencies, machine, side_by_side

import shieldkit as sk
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
        name: sk.Shield(env.observation_space, env.action_space, [Halfspaces(rows)])
        for name, rows in (("numba rows", numba_rows), ("NumPy rows", numpy_rows))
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
    times = latencies(calls, list(zip(states, proposals, strict=True)))
    print("One call (targets: 2x faster with numba rows, no slower with NumPy rows)")
    for name, (median, mean, p99) in times.items():
        print(
            f"  {name:11} median {median:5.1f} us  mean {mean:5.1f} us  p99 {p99:5.1f} us  "
            f"{times['cbfpy'][0] / median:.2f}x by median, {times['cbfpy'][1] / mean:.2f}x by mean"
        )

    jobs = {name: lambda s=s: s.filter_batch(states, proposals) for name, s in shields.items()}
    jobs["cbfpy"] = lambda: np.asarray(vmapped(states, proposals))
    seconds = side_by_side(jobs, rounds=31)
    print(f"{BATCH:,} states at once (target: 10x faster)")
    for name, taken in seconds.items():
        print(f"  {name:11} {BATCH / taken / 1e3:8,.0f} k/s  {seconds['cbfpy'] / taken:.1f}x")


def projection(n, m, target):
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
    print(
        f"  {n:2} x {m:2}: {ours:.2f} us against {theirs:.2f} us, {theirs / ours:.1f}x (target "
        f"{target}x); {(decisions.status != 0).mean():.0%} corrected, within {gap:.0e}"
    )


if __name__ == "__main__":
    print(machine())
    point_mass()
    print("Projection through filter_batch, for each problem, beside DAQP call by call")
    for size in ((2, 8, 10), (6, 16, 5), (12, 48, 2)):
        projection(*size)
