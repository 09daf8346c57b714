"""Turning the user's NumPy functions into tapes and graphs, by running copies of them on symbols.

`tracer.py` is the way in. Only `readings.py`, `reports.py` and `upkeep.py` can be imported without
loading CasADi and numba.
"""
