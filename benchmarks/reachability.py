"""`Reachability` beside MASA's shields, and on a table of a million states.

Run from the repository root: .venv-peers/bin/python -m benchmarks.reachability
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.timing import clock, side_by_side, target
from shieldkit_plugins import Reachability, TransitionTable

STEPS = 500


def frozen(side, share=0.02):
    """Return where a square lake's holes are. The top row has none, so the start is safe."""
    holes = np.random.default_rng(0).random((side, side)) < share
    holes[0], holes[-1, -1] = False, False
    return holes


def lake(**options):
    env = gym.make("FrozenLake-v1", **options)
    return env, set(np.flatnonzero(env.unwrapped.desc == b"H").tolist())


def shielded(env, holes, max_risk=0.0):
    return sk.wrap(env, [Reachability(env, lambda s, a, after, r: after in holes, max_risk)])


def stepping(env):
    """Return a job that takes STEPS random steps, with the resets that they need."""
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(STEPS)]
    env.reset(seed=0)

    def job():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return job


def compare(job, seconds, unit, scale, least):
    ours, theirs = seconds["shieldkit"] * scale, seconds["MASA"] * scale
    bare = f"; bare {seconds['bare'] * scale:.1f}" if "bare" in seconds else ""
    beside = f"{ours:,.1f} and {theirs:,.0f} {unit}{bare}"
    target(f"{job}, beside MASA", theirs / ours, "x", at_least=least, beside=beside)


def beside_masa():
    from benchmarks import masa_lake

    for job, max_risk, least in ("surely safe step", 0.0, 2), ("step at max_risk=0.2", 0.2, 10):
        theirs = masa_lake.labelled(*lake(map_name="8x8"))
        envs = {
            "bare": lake(map_name="8x8")[0],
            "shieldkit": shielded(*lake(map_name="8x8"), max_risk),
            "MASA": masa_lake.risk_shield(theirs, max_risk)
            if max_risk
            else masa_lake.sure_shield(theirs),
        }
        seconds = side_by_side({name: stepping(env) for name, env in envs.items()}, rounds=30)
        compare(f"8x8 lake, {job}", seconds, "µs", 1e6 / STEPS, least)

    cells = np.where(frozen(128), "H", "F")
    cells[0, 0], cells[-1, -1] = "S", "G"
    env, holes = lake(desc=["".join(row) for row in cells])
    theirs = masa_lake.labelled(env, holes)  # not timed, though our own reading of P is
    jobs = {
        "shieldkit": lambda: shielded(env, holes),
        "MASA": lambda: masa_lake.sure_shield(theirs),
    }
    compare("128x128 lake, building", side_by_side(jobs, rounds=3), "ms", 1e3, 10)
    ice = np.flatnonzero(cells != "H")
    same = jobs["shieldkit"]().shield.mask(ice) == jobs["MASA"]().safe_actions[ice]
    assert same.all(), "the two shields must allow the same actions"


def slippery_columns(holes):
    """Return a slippery lake's transitions, twelve for each state, as a user would hold them."""
    side = len(holes)
    state = np.arange(side * side).repeat(12)
    action = np.tile(np.arange(4).repeat(3), side * side)
    heading = (action + np.tile([-1, 0, 1], 4 * side * side)) % 4
    after = (state // side + np.array([0, 1, 0, -1])[heading]).clip(0, side - 1) * side
    after += (state % side + np.array([-1, 0, 1, 0])[heading]).clip(0, side - 1)
    goal = after == side * side - 1
    return state, action, after, np.full(len(state), 1 / 3), goal * 1.0, goal | holes.flat[after]


def build(side):
    """Return the seconds from columns to a shield, and this whole process's peak in GB."""
    shielded(*lake())  # loads the compiled code
    holes = frozen(side)
    columns, listed = slippery_columns(holes), set(np.flatnonzero(holes).tolist())
    start = clock()
    table = TransitionTable(*columns)
    constraint = Reachability(table, lambda s, a, after, r: after in listed, starts=[0])
    sk.Shield(table.states, table.actions, [constraint])
    seconds = clock() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def large_table():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(build, 1000).result()
    target("Building `Reachability` for 1,000,000 states", seconds, "s", at_most=10)
    target("The same, peak memory", peak, "GB", at_most=2)


if __name__ == "__main__":
    large_table()  # first, since a child's peak memory starts from its parent's
    beside_masa()
