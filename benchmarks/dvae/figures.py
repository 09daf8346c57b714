"""Panels for the paper's figures, saved into docs/images."""

from matplotlib.figure import Figure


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
