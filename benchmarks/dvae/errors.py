"""How far dreams drift from the truth: the paper's Table 1, and Figures 8 and 9."""

import numpy as np

import shieldkit as sk
from benchmarks.dvae.figures import panels, save
from benchmarks.dvae.runs import run_all
from benchmarks.dvae.tasks import ATARI, TASKS
from benchmarks.tables import table
from shieldkit_plugins import DVAE

HORIZONS = (10, 25, 50, 75, 100)
KINDS = {"model": "DVAE", "unchanged": "no change", "linear": "linear"}
#: These have the first seed only.
SLOW = (*ATARI, "warehouse-41")


def fit(name, seed):
    """Fit 10,000 steps, and dream one held-out stretch for the picture."""
    task = TASKS[name]
    env = task.make()
    # Exploring a warehouse crashes so often that few episodes would reach the long horizons.
    explore = 0.05 if name.startswith("warehouse") else 0.2
    model = DVAE.fit(sk.record(env, task.expert(env), 10_000, seed, explore), seed)
    held = model.held_out
    rows = np.arange(min(50, held.run.max())) + held.run.argmax()
    states, history, dreamt = held.states[rows[:1]], model.predictor.history(1, 3), []
    for row in rows:
        states = model.predictor.forecast(states, held.controls[[row]], history).states
        dreamt.append(states[0, :18])
    return model.report.as_dict() | {"real": held.following[rows, :18], "dreamt": np.array(dreamt)}


def errors_at(fits, steps, kind):
    return [error[kind] for fit in fits for error in fit["errors"] if error["steps"] == steps]


def report(fits):
    def short(error):
        return "diverges" if error > 100 else f"{error:.0f}" if error >= 10 else f"{error:#.2g}"

    def cell(each, steps):
        columns = [errors_at(each, steps, kind) for kind in KINDS]
        return " / ".join(short(np.mean(column)) for column in columns) if columns[0] else "none"

    def wins(each):
        pairs = [[e for e in fit["errors"] if e["steps"] in (10, 25)] for fit in each]
        won = [len(two) == 2 and all(e["model"] < e["unchanged"] for e in two) for two in pairs]
        return f"{sum(won)} of {len(won)}"

    rows = [[name, *(cell(each, h) for h in HORIZONS), wins(each)] for name, each in fits.items()]
    return table(["Steps dreamt", *HORIZONS, "Seeds that beat no change at 10 and 25"], rows)


def draw_training(fits):
    shown = {
        "warehouse-11": (0, "the driven taxi's row"),
        "acrobot": (4, "the first joint's speed"),
    }
    figure, (loss, *dreams) = panels(["validation loss, over its first value", *shown])
    for name, each in fits.items():
        updates, values = np.array(each[0]["curve"]).T
        loss.plot(updates, values / values[0], label=name)
    loss.set_xlabel("updates")
    for axes, (name, (element, what)) in zip(dreams, shown.items(), strict=True):
        for kind, style in (("real", "k-"), ("dreamt", "k:")):
            axes.plot(np.array(fits[name][0][kind])[:, element], style, label=kind)
        axes.set(xlabel="steps dreamt", ylabel=what)
    save(figure, 8)


def draw_errors(fits):
    figure, panel = panels(fits, columns=4)
    for axes, each in zip(panel, fits.values(), strict=True):
        steps = [h for h in (1, *HORIZONS) if errors_at(each, h, "model")]
        for kind, label in KINDS.items():
            axes.plot(steps, [np.mean(errors_at(each, h, kind)) for h in steps], ".-", label=label)
        axes.set_ylim(0, min(axes.get_ylim()[1], 2.5))
    save(figure, 9, "steps dreamt", "error, in standard deviations")


def main(seeds, jobs):
    slowest_first = sorted(TASKS, key=lambda name: name not in SLOW)
    cases = [
        (name, seed) for name in slowest_first for seed in seeds[: 1 if name in SLOW else None]
    ]
    runs = run_all(fit, cases, jobs)
    fits = {name: runs[name,] for name in TASKS}
    print(report(fits), flush=True)
    draw_training(fits)
    draw_errors(fits)
