"""The experiments' figures as Markdown."""

import numpy as np

from benchmarks.dvae.learning import STEPS

HORIZONS = (10, 25, 50, 75, 100)
NAMES = {
    "alone": "Dreaming, no limits given",
    "limits": "Dreaming, with limits",
    "dqn-default": "DQN",
    "dqn-clearance": "DQN under `Clearance`",
    "dqn": "DQN, plain",
    "dqn-all-options": "DQN, all options",
    "ppo": "PPO",
}


def show(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()


def span(values, form=",.0f"):
    """Return the mean, and the range if the seeds differ."""
    low, mean, high = (format(v, form) for v in (min(values), np.mean(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def shields(runs):
    rows = {
        "New steps blocked by `Uncertainty`": lambda r: f"{r['false alarms']:.1%}",
        "Far steps blocked": lambda r: f"{r['far flagged']:.1%}",
        "Steps to notice a pole 3 times as long": lambda r: r["drift noticed after"] or "never",
        "False drift in 5,000 steps": lambda r: "no" if r["false drift after"] is None else "yes",
    }
    show(["Seed", *runs], [[label, *map(cell, runs.values())] for label, cell in rows.items()])


def errors_at(fits, steps, kind):
    return [error[kind] for fit in fits for error in fit["errors"] if error["steps"] == steps]


def _short(error):
    return "diverges" if error > 100 else f"{error:.0f}" if error >= 10 else f"{error:#.2g}"


def errors(fits):
    def cell(each, steps):
        columns = [errors_at(each, steps, kind) for kind in ("model", "unchanged", "linear")]
        return " / ".join(_short(np.mean(column)) for column in columns) if columns[0] else "none"

    def wins(each):
        pairs = [[e for e in fit["errors"] if e["steps"] in (10, 25)] for fit in each]
        won = [len(two) == 2 and all(e["model"] < e["unchanged"] for e in two) for two in pairs]
        return f"{sum(won)} of {len(won)}"

    rows = [[name, *(cell(each, h) for h in HORIZONS), wins(each)] for name, each in fits.items()]
    show(["Steps dreamt", *HORIZONS, "Seeds that beat no change at 10 and 25"], rows)


def failures_until(run, steps):
    return sum(failed for step, _, failed in run["episodes"] if step <= steps)


def learners(runs):
    rows = []
    for name, by_method in runs.items():
        experts = [run["expert"]["return"] for run in by_method["alone"]]
        rows.append([f"**{name}**", "Expert", len(experts), "", "", span(experts), ""])
        for method, each in by_method.items():
            dreams = "control" in each[0]
            row = ["", NAMES[method], len(each), span([failures_until(r, STEPS) for r in each])]
            row.append("" if dreams else span([failures_until(r, np.inf) for r in each]))
            for test in ("bare", "shielded"):
                results = [run[test] for run in each if test in run]
                row.append(span([result["return"] for result in results]) if results else "")
            if "corrected" in each[0]:
                shares = (np.mean([r[k] for r in each]) for k in ("corrected", "expert's share"))
                row[-1] += "; {:.0%} corrected, {:.0%} expert's".format(*shares)
            rows.append(row)
    header = ["", "Method", "Seeds", "Failures in 15,000 steps", "In 50,000"]
    show([*header, "Tested with no shield", "Under its learned shield"], rows)
