"""Finding the column of times when the user has named none.

To ignore it would take a gap for one step, and read an export that lists the newest row first
backwards. Either gives a false model.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

#: How many rows at the top of a table are looked at.
SAMPLE_ROWS = 64
_DATE = r"(?:\d{1,4}|[^\W\d]{3,9})[-./ ](?:\d\d?|[^\W\d]{3,9}),?[-./ ]\d{1,4}"
_CLOCK = r"\d\d?:\d\d[-+:.,\d ]*(?:[AP]M|Z|UTC)?"
_FORMS = {"date": _DATE, "clock": _CLOCK, "both": f"{_DATE}[ T,]+{_CLOCK}"}

#: Under such a title, a number of five digits or more is a spreadsheet's or a Unix date.
TITLE = re.compile(r"(?i)(?:date|time|date[ _/]?time|time[ _]?stamp)\s*(?:[\[(].*)?")
_SERIAL = r"\d{5,}(?:[.,]\d*)?"


def time_columns(titles: Sequence[Any], samples: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the title of the first column of dates, and of any column of clock times after it.

    Dates that mostly repeat, such as the day on which a batch began, are no clock.
    """
    texts = [[str(cell).strip() for cell in sample] for sample in samples]
    forms = [*map(_form, titles, texts), None]
    for at, form in enumerate(forms):
        if form in ("date", "both"):
            end = at + 1 + (form == "date" and forms[at + 1] == "clock")
            if 2 * len(set(zip(*texts[at:end], strict=True))) > len(texts[at]) > 1:
                return list(titles[at:end])
    return []


def _form(title: Any, cells: Sequence[str]) -> str | None:
    some, serial = cells[:5], [("both", _SERIAL)] if TITLE.fullmatch(str(title)) else []
    for name, pattern in (*_FORMS.items(), *serial):
        if 2 * sum(bool(re.fullmatch(pattern, cell[:64])) for cell in some) > len(some):
            return name
    return None
