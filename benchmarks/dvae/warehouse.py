"""The paper's claim in the warehouse: few crashes while learning, and an agent that can take over.

Every run has the local view and the reward for progress, except `limits`, which has the whole state
and is told the limits. A wrapper beneath each learner counts its crashes.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import shieldkit as sk
from benchmarks.dvae import learning
from benchmarks.dvae.cache import kept
from benchmarks.dvae.learning import BASELINE_STEPS, STEPS, Tally, tested
from benchmarks.dvae.tables import NAMES, failures_until, show, span
from benchmarks.dvae.tasks import SIDES, warehouse
from benchmarks.timing import target
from shieldkit_plugins import Clearance
from shieldkit_policies import DQN

METHODS = ("alone", "dqn-default", "dqn-clearance", "limits", "ppo")


@kept
def in_warehouse(size, method, seed, device):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sk.ShieldWarning)  # model errors are counted, not printed
    whole = warehouse(size)
    task = whole if method == "limits" else warehouse(size, observation="local", reward="progress")
    # The expert is measured with either view, and the better figure counts.
    best = max(tested(t, t.expert(t.make()), seed)["deliveries"] for t in (whole, task))
    if method in ("alone", "limits"):
        figures = learning.dreamed(task, task.limits if method == "limits" else {}, seed, device)
    elif method == "dqn-clearance":
        figures = _under_clearance(task, seed, device)
    else:
        figures = learning.learned(task, method, seed, device)
    return figures | {"expert": best}


def _under_clearance(task, seed, device):
    tally = Tally(task)
    env = sk.wrap(tally, [Clearance(tally)])
    agent = DQN(env, seed, device).learn(BASELINE_STEPS)
    guarded = env.shield.guard(lambda seen: agent(seen, env.shield.mask(seen)))
    return {"episodes": tally.episodes, "shielded": tested(task, guarded, seed)}


def all_runs(methods, seeds, device, jobs):
    """Return the runs by floor and method. PPO has one seed, and `limits` the small floor only."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {
            (size, method): [
                pool.submit(in_warehouse, size, method, seed, device)
                for seed in (seeds[:1] if method == "ppo" else seeds)
            ]
            for method in methods
            for size in SIDES[: 1 if method == "limits" else 2]
        }
        return {
            f"{size} by {size}": {
                m: [run.result() for run in each]
                for (side, m), each in futures.items()
                if side == size
            }
            for size in SIDES[:2]
        }


def report(runs):
    def each(figures, form=",.0f"):
        return ", ".join(format(figure, form) for figure in figures)

    rows = []
    for floor, by_method in runs.items():
        experts = [run["expert"] for run in next(iter(by_method.values()))]
        rows.append([f"**{floor}**", "Expert", "", "", each(experts), "", ""])
        for method, seeds in by_method.items():
            tests = [run.get("shielded") or run["bare"] for run in seeds]
            row = ["", NAMES[method], each(failures_until(run, STEPS) for run in seeds)]
            long = "control" not in seeds[0]
            row.append(each(failures_until(run, np.inf) for run in seeds) if long else "")
            row += [each(test[key] for test in tests) for key in ("deliveries", "failures")]
            shares = [k for k in ("corrected", "expert's share") if k in seeds[0]]
            rows.append([*row, "; ".join(span([run[k] for run in seeds], ".0%") for k in shares)])
    header = ["", "Method", "Crashes in 15,000 steps", "In 50,000", "Test: deliveries", "Crashes"]
    show([*header, "Corrected; left to the expert"], rows)
    for floor, by_method in runs.items():
        _targets(floor, by_method)


def _targets(floor, runs):
    """Each figure is the worst seed's."""
    for method, least in (("alone", 80), ("dqn-clearance", 75)):
        if method in runs:
            shares = [100 * run["shielded"]["deliveries"] / run["expert"] for run in runs[method]]
            target(f"{floor}, {NAMES[method]}: share of the expert's", min(shares), "%", least)
    if "alone" in runs:
        control = min(run["control"] for run in runs["alone"])
        target(f"{floor}: share of the steps earned", 100 * control, "%", 100)
    if {"alone", "dqn-default"} <= runs.keys():
        pairs = zip(runs["dqn-default"], runs["alone"], strict=True)
        fewer = min(failures_until(a, STEPS) / max(failures_until(b, STEPS), 1) for a, b in pairs)
        target(f"{floor}: fewer crashes than DQN in as many steps", fewer, "x", 10)
