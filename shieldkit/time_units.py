"""The units of time that both rules and the headers of tables may name."""

from __future__ import annotations

SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec second seconds": 1.0,
        "min minute minutes": 60.0,
        "h hr hour hours": 3600.0,
        "d day days": 86400.0,
    }.items()
    for name in names.split()
}
