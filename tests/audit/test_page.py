import json
import os
import re
import shutil
import subprocess
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import shieldkit as sk
from shieldkit import audit
from shieldkit.errors import printable
from shieldkit.rollout import random_policy, rollout

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-format-1.jsonl"
HOSTILE = '</title><img src=x><script>document.body.remove()</script>{{7*7}}"\x1b[2J\u202e'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
BOX = spaces.Box(-1, 1, (2,))
FIRST_LOW = sk.allow(lambda observation, action: np.ravel(action)[0] < 1, name="first")


class Page(HTMLParser):
    """A page's tags, and the text of each section. A chart's tips count as text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self._section = [], {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag in ("div", "section"):
            self._section = dict(attributes).get("id", self._section)

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self._section, []).append(" ".join(data.split()))

    def counts(self, section):
        tips = (re.fullmatch(r"(.+): ([\d,]+)(, .*)?", text) for text in self.texts[section])
        return [(tip[1], int(tip[2].replace(",", ""))) for tip in tips if tip]


@pytest.fixture
def page(log, tmp_path):
    return lambda source=log, **options: Page(
        audit.report(source, tmp_path / "report.html", **options).read_text("utf-8")
    )


def test_the_charts_hold_the_true_counts(log, page):
    rule = sk.allow(lambda cell, action: (cell, action) not in [(36, 1), (25, 2)], name="edge")
    env = gym.make("CliffWalking-v1", max_episode_steps=30)
    with sk.wrap(env, [rule], audit=log, violation=lambda step: step.reward == -100) as env:
        steps = list(rollout(env, random_policy(env.action_space, 0), 1500, 0))
    blocked = [step for step in steps if step.info["shield"]["status"]]
    cells = [step.observation for step in blocked]
    falls = sum(step.reward == -100 for step in steps)
    shown = page()
    assert shown.texts["figures"][:4] == ["1,500", "decisions", str(len(cells)), "interventions"]
    assert dict(shown.counts("places")) == {f"state {cell}": cells.count(cell) for cell in (25, 36)}
    upward = sum((step.observation, step.action) == (36, 0) for step in blocked)
    assert dict(shown.counts("actions"))["proposed 1, executed 0"] == upward
    for name, total in {"edge": len(cells), "real violations": falls}.items():
        assert sum(n for tip, n in shown.counts("time") if tip == name) == 2 * total > 0
    assert str(cells.count(36)) in shown.texts["worst"]
    # A colour of an element's own would override the legend's, and the dark scheme's.
    assert not [a for _, a in shown.tags if "#" in a.get("style", "")]


def test_the_worst_events_lead_with_faults_and_then_costs(log, page):
    costly = sk.limit(lambda cell, action: cell * action, at_most=0, name="costly")
    shield = sk.Shield(spaces.Discrete(99), spaces.Discrete(2), [costly], fallback=0, audit=log)
    for cell in [*np.random.default_rng(0).permutation(99).tolist(), np.nan]:
        shield.filter(cell, 1)
    texts = page().texts["worst"]
    assert texts.index("fallback") < texts.index("corrected")
    costs = [text for text in texts if text.startswith("costly")]
    assert costs == [f"costly, cost {cost}" for cost in range(98, 87, -1)]


@pytest.mark.parametrize(
    ("observations", "actions", "axis"),
    [
        (spaces.Box(-5, 5, (4,)), spaces.Box(-1, 1, (7,)), "observation[1]"),
        (spaces.Box(1e12, 1e12 + 1, (), np.float64), spaces.Box(-1, 1, ()), "step"),
        (spaces.Discrete(500, start=-3), spaces.Discrete(40), "state"),
        (spaces.Discrete(10**9), spaces.MultiBinary(3), "observation"),
        (spaces.Dict(a=BOX, pos=spaces.MultiDiscrete([9, 99])), spaces.Discrete(3), "pos[1]"),
        (spaces.Tuple([spaces.Discrete(4)] * 2), spaces.MultiDiscrete([3, 3]), "1"),
        (spaces.Box(0, 255, (40, 40), np.uint8), spaces.Discrete(2), "episode"),
        (spaces.Graph(BOX, None), spaces.Discrete(2), "episode"),
    ],
)
def test_every_kind_of_space_gets_a_map(log, page, records, observations, actions, axis):
    observations.seed(0), actions.seed(0)
    boxed = isinstance(actions, spaces.Box)
    with sk.Shield(observations, actions, [] if boxed else [FIRST_LOW], audit=log) as shield:
        for _ in range(20):
            shield.filter(observations.sample(), actions.sample() * (3 if boxed else 1))
    shown = page()
    assert axis in shown.texts["places"]
    assert sum(count for _, count in shown.counts("places")) == len(records(log, "intervention"))
    assert "proposed" in shown.texts["actions"]
    assert not [a for _, a in shown.tags if re.search(r"\b(nan|inf)\b", str(a.values()))]


def test_a_fleets_changes_are_pooled(log, page):
    fleet = spaces.MultiDiscrete([2] * 5)
    still = sk.allow(lambda observation, action: not action[:2].any(), name="still")
    sk.Shield(BOX, fleet, [still], audit=log).filter([0, 0], [1, 1, 1, 0, 1])
    assert page().counts("actions") == [("proposed 1, executed 0", 2)]


def test_axes_can_be_chosen(log, page):
    space = spaces.Dict(speed=spaces.Discrete(5), arm=spaces.Box(0, 9, (2, 2)))
    shield = sk.Shield(space, spaces.Discrete(2), [FIRST_LOW], audit=log, fallback=0)
    for corner in (7, np.nan):
        shield.filter({"speed": 3, "arm": [[0, 1], [corner, 2]]}, 1)
    shown = page(x="speed", y="arm.2")
    assert shown.counts("places") == [("speed 3, arm[1, 0] 7", 1)]
    assert "1 record(s) have no place" in shown.texts["places"][-1]
    with pytest.raises(sk.InvalidInput, match="no element 'sped'; did you mean 'speed'"):
        page(x="sped")


def test_violations_model_errors_and_damage_are_shown(log, page):
    log.write_bytes(FIXTURE.read_bytes() + b"torn")
    shown = page()
    assert "with reward -100" in " ".join(shown.texts["faults"])
    assert "it fell" in " ".join(shown.texts["faults"])
    assert "not a whole JSON record" in " ".join(shown.texts["notes"])


def test_a_log_with_no_intervention_has_a_page(log, page, shield_for):
    shield_for(log).close()
    assert "There were no interventions." in page().texts["time"]


def test_the_report_never_replaces_a_log(tmp_path, shield_for):
    shield_for(tmp_path / "log").close()
    shield_for(tmp_path / "log.html").close()
    (tmp_path / "link.html").symlink_to("another.log")
    for name in ("log", "log.html", "link.html", "another.jsonl", "old.jsonl.gz", "shield.toml"):
        with pytest.raises(sk.InvalidInput, match="place of a log"):
            audit.report([tmp_path / "log", tmp_path / "log.html"], tmp_path / name)


def assert_inert(shown):
    assert not {tag for tag, _ in shown.tags} & {"script", "img", "iframe"}
    links = [a[key] for _, a in shown.tags for key in ("src", "href") if key in a]
    assert links == ["data:,"]
    spelt = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert spelt in shown.texts["constraints"]


def test_markup_in_a_name_stays_text(log, page, shield_for):
    shield_for(log, name=HOSTILE).filter(0, 1)
    assert_inert(page(constraint=HOSTILE))


@pytest.mark.filterwarnings("error")
def test_an_axis_label_stays_text_whatever_the_users_matplotlib_settings(log, page):
    key = HOSTILE + r"$\nonsense$ 位置"
    space = spaces.Dict({key: BOX})
    sk.Shield(space, spaces.Discrete(2), [FIRST_LOW], audit=log).filter({key: [0.5, 0]}, 1)
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        shown = page()
        assert matplotlib.rcParams["text.usetex"]
    assert not {tag for tag, _ in shown.tags} & {"script", "img"}
    assert f"{printable(key)}[0]" in shown.texts["places"]


@pytest.mark.parametrize("seconds", [0, 0.3, 45, 3000, 9e4, 4e6, 1e9])
@pytest.mark.filterwarnings("error")
def test_the_clock_shows_every_record_over_any_span(log, page, records, shield_for, seconds):
    with shield_for(log) as shield:
        shield.filter_batch([0] * 4, [1] * 4)
    lines = records(log)
    for number, record in enumerate(lines):
        record["time"] = datetime.fromtimestamp(1.8e9 + seconds * number / 3, UTC).isoformat()
    log.write_text("".join(json.dumps(record) + "\n" for record in lines))
    assert sum(count for _, count in page().counts("time")) == 2 * 4


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_chromium_draws_the_page_and_requests_nothing(log, shield_for, tmp_path):
    shield_for(log, name=HOSTILE).filter_batch([1, 2, 2], [1, 1, 1])
    report = audit.report(log, tmp_path / "report.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --enable-logging=stderr"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    files = {"user-data-dir": "profile", "screenshot": "page.png"}
    paths = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    command = [CHROMIUM, *flags.split(), *paths, "--window-size=1200,900", "--dump-dom"]
    done = subprocess.run(
        [*command, report.as_uri()], capture_output=True, encoding="utf-8", timeout=120, check=True
    )
    shown = Page(done.stdout)
    assert_inert(shown)
    assert {"time", "places", "actions", "constraints", "worst"} <= shown.texts.keys()
    # The page's policy forbids every request, and the console would tell of one that it stopped.
    assert "default-src 'none'" in done.stdout
    assert ":CONSOLE" not in done.stderr

    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == [0x2F, 0x78, 0xD2]).all(axis=-1).sum() > 1000  # the bars' blue


def test_live_runs_are_not_shown_as_shadow_because_another_run_was(log, shield_for, tmp_path):
    def text():
        return audit.report(log, tmp_path / "page.html").read_text("utf-8")

    shield_for(log, shadow=True).filter(0, 1)
    assert "interventions, in shadow" in text()
    shield_for(log).filter(0, 1)
    assert "interventions, in shadow" not in text()
    assert "1 of the 2 runs were in shadow mode" in text()
