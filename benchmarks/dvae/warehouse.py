"""The paper's claim in the warehouse: few crashes while learning, and an agent that can take over.

Every run has the local view and the reward for progress, except `limits`, which has the whole state
and is told the limits. A wrapper beneath each learner counts its crashes.
"""

import numpy as np

import shieldkit as sk
from benchmarks.dvae import learning
from benchmarks.dvae.figures import panels, save
from benchmarks.dvae.learning import BASELINE_STEPS, NAMES, STEPS, Tally, failures_until, tested
from benchmarks.dvae.runs import run_all
from benchmarks.dvae.tasks import SIDES, warehouse
from benchmarks.tables import table
from shieldkit_plugins import Clearance
from shieldkit_policies import DQN

#: The slowest come first, so that no core waits for one at the end.
METHODS = ("alone", "ppo", "dqn-clearance", "dqn-default", "expert")
STYLES = {
    "alone": {"color": "tab:blue", "linewidth": 2.5},
    "dqn-default": {"color": "tab:orange"},
    "dqn-clearance": {"color": "tab:green"},
    "ppo": {"color": "tab:gray"},
}
WINDOW = 2000


def trial(size, method, seed):
    whole, task = warehouse(size), warehouse(size, observation="local", reward="progress")
    if method == "expert":  # with either view, and the better figure counts
        tests = [tested(each, each.expert(each.make()), seed) for each in (whole, task)]
        return {"bare": max(tests, key=lambda test: test["deliveries"])}
    if method == "limits":
        return learning.dreamed(whole, whole.limits, seed)
    if method == "alone":
        return learning.dreamed(task, {}, seed)
    if method != "dqn-clearance":
        return learning.learned(task, method, seed)
    tally = Tally(task)
    env = sk.wrap(tally, [Clearance(tally)])
    agent = DQN(env, seed).learn(BASELINE_STEPS)
    guarded = env.shield.guard(lambda seen: agent(seen, env.shield.mask(seen)))
    return {"episodes": tally.episodes, "shielded": tested(task, guarded, seed)}


def report(runs):
    def listed(figures):
        return ", ".join(f"{figure:,.0f}" for figure in figures)

    rows = []
    for floor, by_method in runs.items():
        for method, seeds in by_method.items():
            tests = [run.get("shielded") or run["bare"] for run in seeds]
            row = [floor, NAMES[method], *learning.failure_cells(seeds, listed)]
            row += [listed(test[key] for test in tests) for key in ("deliveries", "failures")]
            row.append(listed(run["bare"]["failures"] for run in seeds if "control" in run))
            rows.append([*row, *learning.share_cells(seeds)])
    head = ["Floor", "Method", f"Crashes in {STEPS:,} steps", f"In {BASELINE_STEPS:,}"]
    head += ["Test: deliveries", "Crashes", "Crashes without its shield"]
    return table([*head, "Corrected", "Left to the expert"], rows)


def targets(runs):
    """Yield each target's name, the figure of every seed, the least that it may be, and a form."""
    pairs = zip(runs["dqn-default"], runs["alone"], strict=True)
    fewer = [failures_until(a, STEPS) / max(failures_until(b, STEPS), 1) for a, b in pairs]
    yield "Dreaming: times fewer crashes than DQN", fewer, 10, ".1f"
    yield "Dreaming: share of the steps earned", [r["control"] for r in runs["alone"]], 1, ".0%"
    for method, name, least in (
        ("alone", "Dreaming", 0.8),
        ("dqn-clearance", NAMES["dqn-clearance"], 0.75),
    ):
        pairs = zip(runs[method], runs["expert"], strict=True)
        shares = [a["shielded"]["deliveries"] / b["bare"]["deliveries"] for a, b in pairs]
        yield f"{name}: share of the expert's deliveries", shares, least, ".1%"


def verdicts(runs):
    rows = []
    for floor, by_method in runs.items():
        for name, figures, least, form in targets(by_method):
            verdict = "met" if min(figures) >= least else "**missed**"
            rows.append([floor, name, format(min(figures), form), format(least, form), verdict])
    return table(["Floor", "Target", "Worst seed", "At least", ""], rows)


def draw_curves(runs, number, measure, label, scale="linear"):
    """Plot `measure(episodes, step)` against real steps, as the mean over the seeds."""
    figure, panel = panels(runs, columns=2)
    for axes, by_method in zip(panel, runs.values(), strict=True):
        for method, style in STYLES.items():
            histories = [np.array(run["episodes"], float) for run in by_method[method]]
            steps = np.linspace(500, max(history[-1, 0] for history in histories), 100)
            means = [np.mean([measure(history, step) for history in histories]) for step in steps]
            axes.plot(steps / 1000, means, label=NAMES[method].replace("`", ""), **style)
        axes.set_yscale(scale)
        if scale == "symlog":
            axes.set_ylim(bottom=-0.2)
    save(figure, number, "thousands of real steps", label)


def draw_failures(runs):
    def so_far(episodes, step):
        return episodes[episodes[:, 0] <= step, 2].sum()

    draw_curves(runs, 10, so_far, "real failures so far", "symlog")


def draw_returns(runs):
    def recent(episodes, step):
        ended = episodes[(step - WINDOW < episodes[:, 0]) & (episodes[:, 0] <= step), 1]
        return ended.mean() if len(ended) else np.nan

    draw_curves(runs, 11, recent, f"return over the last {WINDOW:,} steps")


def main(seeds, jobs):
    """PPO has one seed."""
    cases = [
        (size, method, seed)
        for method in METHODS
        for size in SIDES[:2]
        for seed in seeds[: 1 if method == "ppo" else None]
    ]
    runs = by_floor(run_all(trial, cases, jobs))
    print(report(runs), verdicts(runs), sep="\n\n", flush=True)
    draw_failures(runs)
    draw_returns(runs)


def with_limits(seeds, jobs):
    """This has the small floor only, since limits are slow to check on a wide observation."""
    print(report(by_floor(run_all(trial, [(SIDES[0], "limits", seed) for seed in seeds], jobs))))


def by_floor(done):
    return {
        f"{size} by {size}": {each: done[size, each] for each in NAMES if (size, each) in done}
        for size, _ in done
    }
