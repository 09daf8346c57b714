"""The paper's Figures 8 to 11, drawn into docs/images."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.dvae.tables import HORIZONS, NAMES, errors_at

STYLES = {
    "alone": {"color": "tab:blue", "linewidth": 2.5},
    "limits": {"color": "tab:cyan", "linestyle": "--"},
    "dqn-default": {"color": "tab:orange"},
    "dqn-clearance": {"color": "tab:green"},
    "ppo": {"color": "tab:gray"},
}
WINDOW = 2000


def panels(names, columns=3):
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(11, 2.7 * rows + 0.6), layout="constrained")
    axes = [figure.add_subplot(rows, columns, at + 1, title=name) for at, name in enumerate(names)]
    return figure, axes


def save(figure, number, x=None, y=None):
    handles = {}
    for axes in figure.axes:
        handles |= {line.get_label(): line for line in axes.lines if line.get_label()[0] != "_"}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=min(len(handles), 5))
    if x:
        figure.supxlabel(x)
        figure.supylabel(y)
    figure.savefig(f"docs/images/dvae-figure-{number}.png", dpi=80)


def model(fits):
    shown = {
        "warehouse-11": (0, "the driven taxi's row"),
        "acrobot": (4, "the first joint's speed"),
    }
    shown = {name: what for name, what in shown.items() if name in fits}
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


def errors(fits):
    figure, panel = panels(fits, columns=4)
    for axes, each in zip(panel, fits.values(), strict=True):
        steps = [h for h in (1, *HORIZONS) if errors_at(each, h, "model")]
        for kind, label in (("model", "DVAE"), ("unchanged", "no change"), ("linear", "linear")):
            axes.plot(steps, [np.mean(errors_at(each, h, kind)) for h in steps], ".-", label=label)
        axes.set_ylim(0, min(axes.get_ylim()[1], 2.5))
    save(figure, 9, "steps dreamt", "error, in standard deviations")


def curves(runs, number, measure, label, scale="linear"):
    """Plot `measure(episodes, step)` against real steps, as the mean over the seeds."""
    figure, panel = panels(runs, columns=2)
    for axes, by_method in zip(panel, runs.values(), strict=True):
        for method, each in by_method.items():
            histories = [np.array(run["episodes"], float) for run in each]
            steps = np.linspace(500, max(history[-1, 0] for history in histories), 100)
            means = [np.mean([measure(history, step) for history in histories]) for step in steps]
            axes.plot(steps / 1000, means, label=NAMES[method].replace("`", ""), **STYLES[method])
        axes.set_yscale(scale)
        if scale == "symlog":
            axes.set_ylim(bottom=-0.2)
    save(figure, number, "thousands of real steps", label)


def failures(runs):
    def so_far(episodes, step):
        return episodes[episodes[:, 0] <= step, 2].sum()

    curves(runs, 10, so_far, "real failures so far", "symlog")


def returns(runs):
    def recent(episodes, step):
        ended = episodes[(step - WINDOW < episodes[:, 0]) & (episodes[:, 0] <= step), 1]
        return ended.mean() if len(ended) else np.nan

    # The agent that is given limits has the whole state and another reward.
    alike = {k: {m: each for m, each in by.items() if m != "limits"} for k, by in runs.items()}
    curves(alike, 11, recent, f"return over the last {WINDOW:,} steps")
