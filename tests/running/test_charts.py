import numpy as np

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.page.courses import BINS, Course
from shieldkit.audit.read.selection import Selection
from tests.running.plant import rest, shield

RULES = [
    sk.rule("1 <= heat + 2 * speed <= cap + 1 and abs(speed) <= 2", name="<b>load"),
    sk.soft(sk.rule("cap >= heat", name="cool")),
    sk.rule("heat <= 77", when="speed == 2"),
    sk.rule("abs(speed - prev(speed)) <= 2"),
    rest(1),
]


def course_of(log):
    records = audit.Log(log)
    course = Course(records, Selection())
    for record in records:
        course.add(record)
    course.finish()
    return course


def test_the_charts_follow_values_limits_updates_and_restarts(tmp_path):
    options = sk.Audit(log := tmp_path / "a.jsonl", every_step=True)
    with shield(*RULES, audit=options) as first:
        first.filter([3.0], 0)
        first.filter([7.0], 2)
        first.update(parameters={"cap": 5})
        first.filter([2.0], 1)
        first.save_state(tmp_path / "state")
    with shield(*RULES, audit=options) as second:
        second.load_state(tmp_path / "state")
        second.override([4.0], 2)
    course = course_of(log)
    assert list(course.points) == ["heat", "speed", "heat + 2 * speed"]
    steps, executed, _, proposed, _ = course.points["heat + 2 * speed"].T
    assert (steps.tolist(), executed.tolist()[2:]) == ([0, 1, 2, 3], [4, 8])
    assert executed[1] in (7, 9) and np.nan_to_num(proposed).tolist() == [0, 11, 0, 0]
    limits = {step: [(x.quantity[:6], x.value, x.soft) for x in xs] for step, xs in course.stages}
    assert limits == {
        step: [
            *(("heat +", 1, False), ("heat +", cap + 1, False)),
            *(("speed", 2, False), ("speed", -2, False), ("heat", cap, True)),
        ]
        for step, cap in ((0, 9), (2, 5))
    }
    assert [mark[:2] for mark in course.marks] == [(2, "update"), (3, "update"), (3, "override")]
    page = audit.report(log, tmp_path / "r.html").read_text()
    for text in ("<h3>heat [kW]</h3>", "cap from 9.0 to 5.0", "state restored", "&lt;b&gt;load: 1"):
        assert text in page
    assert "<b>load" not in page


def test_a_long_run_keeps_its_peaks(tmp_path):
    with shield(audit=sk.Audit(log := tmp_path / "a.jsonl", every_step=True)) as guarded:
        for at in range(9000):
            guarded.filter([{4321: 9.5, 17: 0.5}.get(at, 5.0)], 0)
    steps, low, high, _, _ = course_of(log).points["heat"].T
    assert (len(steps), low.min(), high.max()) == (BINS, 0.5, 9.5)
    assert abs(steps[high.argmax()] - 4321) < 9000 / BINS
