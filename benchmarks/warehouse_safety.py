"""The warehouse's long runs: crashes, deliveries, and how the expert compares with the best.

`python -m benchmarks.warehouse_safety [crashes] [deliveries] [alone]`; all three take several
minutes. Crashes and deliveries are counted by the environment.
"""

import itertools
import math
import sys

import gymnasium as gym
import numpy as np
from scipy.sparse import csgraph, csr_array

import shieldkit as sk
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


def cases(modes=MODES):
    for mode, layout, size in itertools.product(modes, LAYOUTS, PRESETS):
        options = {"size": size, "layout": layout, "taxis": PRESETS[size]} | MODES[mode]
        yield f"{mode:19}{layout:8}{size:3}", options


def crashes():
    print("Crashes in 1 M shielded taxi-steps or more (target: 0), and in 20 steps without")
    for label, options in cases():
        env = warehouses(math.ceil(10**6 / STEPS / options["taxis"]), **options)
        for name, driver in {"random": random_driver, "ramming": ramming_driver}.items():
            safe, bare = run(shielded(env), driver(env)), run(env, driver(env), 20)
            print(
                f"{label} {name:8}{safe['crashes']} in {safe['moves']:,}, "
                f"{safe['changed'] / safe['moves']:4.0%} changed; bare {bare['crashes']:6,} in "
                f"{bare['moves']:,}, the first at step {bare['first crash']}",
                flush=True,
            )


def deliveries(count=8):
    print(f"Per floor and {STEPS:,} steps, over {count} floors (target: racer / expert >= 1)")
    for label, options in cases(["discrete", "thrusters", "thrusters, 4 ticks"]):
        env = warehouses(count, **options)
        expert, racer = run(env, WarehouseExpert(env)), run(shielded(env), Racer(env, SEED))
        both = "; ".join(
            f"{name} {totals['deliveries'] / count:6.0f} deliveries, {totals['crashes']} crashes, "
            f"{totals['stalls'] / count:5.1f} stalls, lull {totals['longest lull']:2}"
            for name, totals in {"expert": expert, "racer": racer}.items()
        )
        ratio, changed = (
            racer["deliveries"] / expert["deliveries"],
            racer["changed"] / racer["moves"],
        )
        print(f"{label} {both}, {changed:.0%} changed; ratio {ratio:.2f}", flush=True)


def alone(count=64):
    print(f"Deliveries of one taxi in {STEPS:,} steps (target: expert / best >= 0.7)")
    for label, options in cases(["discrete"]):
        env = warehouses(count, **options | {"taxis": 1})
        best = best_rate(Site.of(env)) * STEPS
        expert = run(env, WarehouseExpert(env))["deliveries"] / count
        print(f"{label} best {best:6.1f}, expert {expert:6.1f}: {expert / best:.2f}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (crashes, deliveries, alone)}
    for name in sys.argv[1:] or parts:
        parts[name]()
