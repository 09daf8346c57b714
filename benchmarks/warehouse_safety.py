"""The warehouse's long runs: crashes, deliveries, and how the expert compares with the best.

    python -m benchmarks.warehouse_safety {crashes,deliveries}

Crashes and deliveries are counted by the environment.
"""

import argparse
import itertools
import math
import sys

import gymnasium as gym
import numpy as np
from scipy.sparse import csgraph, csr_array

import shieldkit as sk
from benchmarks.tables import table
from shieldkit.envs.warehouse import Racer, Site, motion
from shieldkit.envs.warehouse.crashes import CrashTest
from shieldkit.envs.warehouse.devices import Device
from shieldkit.envs.warehouse.features import LOADED
from shieldkit_plugins import Clearance
from shieldkit_policies import WarehouseExpert

PRESETS = {11: 8, 21: 24, 41: 64}
LAYOUTS = ("grid", "aisle", "shuttle")
MODES = {
    "discrete": {},
    "thrusters": {"control": "continuous"},
    "discrete, 4 ticks": {"ticks": 4},
    "thrusters, 4 ticks": {"control": "continuous", "ticks": 4},
}
STEPS, SEED = 1000, 0


def warehouses(count, **options):
    options = {"on_crash": "continue", "episode_steps": 10**9} | options
    return gym.make_vec("shieldkit/Warehouse-v0", num_envs=count, **options)


def shielded(env):
    return sk.wrap(env, [Clearance(env)])


def random_driver(env, seed=SEED):
    site, generator = Site.of(env), np.random.default_rng([seed, 1])
    if site.control == "discrete":
        return lambda batch: generator.integers(9, size=(len(batch), *site.action_shape))
    return lambda batch: generator.random((len(batch), *site.action_shape), np.float32)


def ramming_driver(env, seed=SEED):
    """Full thrust at where another taxi will be: the nearest, or now and then a new victim."""
    site, generator = Site.of(env), np.random.default_rng([seed, 2])
    whims, calls = np.ones((site.taxis, site.taxis), np.float32), itertools.count()

    def drive(batch):
        if next(calls) % 10 == 0:
            whims[:] = generator.lognormal(sigma=1.5, size=whims.shape)
            np.fill_diagonal(whims, 1e9)
        fleet = site.fleet(batch)
        ahead = (fleet[..., :2] + fleet[..., 2:4]).transpose(2, 0, 1)
        gaps = ahead[:, :, None] - ahead[..., None]
        victim = ((np.abs(gaps).sum(axis=0) + 1) * whims).argmin(axis=2)
        aim = np.take_along_axis(gaps, victim[None, ..., None], axis=3)[..., 0].transpose(1, 2, 0)
        aim /= np.abs(aim).max(axis=2, keepdims=True).clip(min=1e-3)
        return site.actions(aim[:, site.agents])

    return drive


def run(env, driver, steps=STEPS, seed=SEED):
    """Return totals over all rows. A stall is a leg of an order that takes 10 floor sides."""
    site = Site.of(env)
    batch, _ = env.reset(seed=seed)
    totals = dict.fromkeys(["crashes", "deliveries", "changed", "stalls", "longest lull"], 0)
    waits = np.zeros((env.num_envs, len(site.driven)), int)
    for step in range(1, steps + 1):
        loaded, proposal = site.fleet(batch)[:, site.agents, LOADED].copy(), driver(batch)
        batch, _, _, _, info = env.step(proposal)
        totals["crashes"] += int(info["crashed"].sum())
        totals["deliveries"] += int(info["deliveries"].sum())
        if totals["crashes"]:
            totals.setdefault("first crash", step)
        if "shield" in info:
            differs = site.thrusts(proposal) != site.thrusts(info["shield"]["action"])
            totals["changed"] += int((differs[..., 0] | differs[..., 1]).sum())
        waits = np.where(site.fleet(batch)[:, site.agents, LOADED] != loaded, 0, waits + 1)
        totals["stalls"] += int((waits == 10 * max(site.floor.shape)).sum())
        totals["longest lull"] = max(totals["longest lull"], int(waits.min(axis=1).max()))
    return totals | {"moves": steps * env.num_envs * len(site.driven)}


def best_rate(site):
    """Return the most deliveries a step that any driver alone can average, with discrete thrust.

    This is dynamic programming over orders: the driver knows how targets are drawn, and picks the
    velocity at which it arrives with the next leg in mind. It may graze what it does not hit.
    """
    floor, top = site.floor, site.max_speed
    shape = (*floor.shape, 2 * top + 1, 2 * top + 1)
    states, index = math.prod(shape), np.indices(shape).reshape(4, -1)
    crashes, edges = CrashTest(Device(), site, states), []
    for thrust in motion.THRUSTS:
        move = (index[2:] - top + thrust[:, None]).clip(-top, top).astype(np.float32)
        fine = ~crashes(index[:2].astype(np.float32), move) & ~floor.racks[tuple(index[:2])]
        after = np.vstack([index[:2] + move, move + top])[:, fine].astype(int)
        edges.append([np.ravel_multi_index(tuple(after), shape), np.flatnonzero(fine)])
    backwards = np.unique(np.hstack(edges), axis=1)
    points = np.vstack([floor.pickups, floor.deliveries])
    arrivals = np.arange(states).reshape(*floor.shape, -1)[tuple(points.T)]
    is_pickup = np.arange(len(points)) < len(floor.pickups)
    # One more node for each point leads to its arrival states, at the cost of the legs after it.
    sources = states + np.arange(len(points))
    pairs = np.hstack([backwards, [sources.repeat(arrivals.shape[1]), arrivals.ravel()]])
    to_go = [np.zeros(arrivals.shape)]
    for _ in range(6):
        weights = np.concatenate([np.ones(backwards.shape[1]), to_go[-1].ravel() + 1])
        graph = csr_array((weights, tuple(pairs.astype(np.int32))), (states + len(points),) * 2)
        times = csgraph.dijkstra(graph, indices=sources)[:, arrivals] - 1
        fetch, deliver = times[is_pickup].mean(axis=0), times[~is_pickup].mean(axis=0)
        to_go.append(np.where(is_pickup[:, None], deliver, fetch))
    at_rest = arrivals.shape[1] // 2
    return 1 / (to_go[-1][:, at_rest] - to_go[-3][:, at_rest]).mean()


def floors(sizes):
    for layout, size in itertools.product(LAYOUTS, sizes):
        print(layout, size, file=sys.stderr)
        yield {"size": size, "layout": layout, "taxis": PRESETS[size]}


def crashes(sizes, steps):
    """Give each run 1,000 taxis or more, in as many floors as that takes."""
    runs = {"Random": [], "Ramming": []}
    for options in floors(sizes):
        for mode in MODES.values():
            env = warehouses(math.ceil(1000 / options["taxis"]), **options, **mode)
            for name, driver in ("Random", random_driver), ("Ramming", ramming_driver):
                safe, bare = run(shielded(env), driver(env), steps), run(env, driver(env), 20)
                runs[name].append((safe["moves"], safe["crashes"], bare["first crash"]))
    head = ["Controller", "Runs", "Taxi-steps in the shortest", "Crashes"]
    rows = []
    for name, each in runs.items():
        moves, crashed, firsts = zip(*each, strict=True)
        rows.append([name, len(each), min(moves), sum(crashed), max(firsts)])
    return table([*head, "Bare: every run had crashed by step"], rows)


def deliveries(sizes, steps, count=8, lone_count=64):
    rows, crashed, lull = [], 0, 0
    for options in floors(sizes):
        lone = warehouses(lone_count, **options | {"taxis": 1})
        alone = run(lone, WarehouseExpert(lone), steps)["deliveries"] / lone_count
        pairs = []
        for mode in ("discrete", "thrusters", "thrusters, 4 ticks"):
            env = warehouses(count, **options, **MODES[mode])
            expert = run(env, WarehouseExpert(env), steps)
            pairs.append((expert, racer := run(shielded(env), Racer(env, SEED), steps)))
            crashed += expert["crashes"] + racer["crashes"]
            lull = max(lull, expert["longest lull"])
        counts = [f"{t['deliveries'] / count:.0f}, {t['stalls'] / count:.1f}" for t in pairs[0]]
        counts[1] += f", {pairs[0][1]['changed'] / pairs[0][1]['moves']:.0%}"
        ratios = [f"{racer['deliveries'] / expert['deliveries']:.2f}" for expert, racer in pairs]
        share = f"{alone / (best_rate(Site.of(lone)) * steps):.2f}"
        rows.append([options["layout"], options["size"], share, *counts, *ratios])
    head = ["Layout", "Size", "Expert alone / best", "Expert: deliveries, stalls"]
    head += ["Shielded racer: deliveries, stalls, moves changed", "Racer / expert"]
    return (
        f"{table([*head, 'With thrusters', 'And 4 ticks'], rows)}\n\nCrashes in all these runs: "
        f"{crashed}. The longest that the expert's fleet went without an arrival: {lull} steps."
    )


def main():
    parts = {"crashes": crashes, "deliveries": deliveries}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--sizes", type=int, nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    print(parts[options.part](options.sizes, options.steps))


if __name__ == "__main__":
    main()
