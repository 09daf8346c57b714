"""How long a table takes to become a log.

The yardstick is `pandas.read_csv` alone, with the dates parsed in a given format. It makes no
steps, and leaves a column with a bad cell as text.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import shieldkit as sk
from benchmarks.tables import table
from benchmarks.timing import side_by_side

FORMATS = {"clean": "%Y-%m-%d %H:%M:%S", "export": "%d.%m.%Y %H:%M"}


def export(rows, kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(20, 5, (rows, 6)).round(3), columns=list("abcduv"))
    frame["t"] = pd.date_range("2025-01-13", periods=rows, freq="min").strftime(FORMATS[kind])
    if kind == "export":
        frame["u"] = np.where(frame["u"] > 20, "ON", "OFF")
        frame["a"] = frame["a"].astype(object).mask(rng.random(rows) < 0.01, "Bad")
        frame["b"] = frame["b"].mask(rng.random(rows) < 0.01, -9999)
    return frame


def main():
    lines = []
    read = partial(sk.Transitions.from_table, observation=list("abcd"), action=list("uv"), time="t")
    with tempfile.TemporaryDirectory() as folder:
        for rows, rounds in ((100, 15), (200_000, 3)):
            for kind, form in FORMATS.items():
                export(rows, kind).to_csv(path := Path(folder, "log.csv"), index=False)
                alone = partial(pd.read_csv, path, parse_dates=["t"], date_format=form)
                times = side_by_side({"from_table": partial(read, path), "pandas": alone}, rounds)
                lines.append([rows, kind, *(1e3 * time for time in times.values())])
    print(table(["Rows", "Table", "`from_table`, ms", "`pandas.read_csv` alone, ms"], lines))


if __name__ == "__main__":
    main()
