import http.client
import pickle
import shutil
import subprocess
import sys
import threading

import gymnasium as gym
import pytest

import shieldkit as sk

prometheus = pytest.importorskip("prometheus_client")
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from shieldkit import monitoring  # noqa: E402
from shieldkit.monitoring import Metrics  # noqa: E402

ODD_NAME = 'a "quoted"\\ name\nwith é'


class Surprised(sk.Constraint):
    name = "model"

    def cost(self, observations, actions):
        return actions * 0.0

    def observe(self, outcome):
        outcome.report("not as foreseen", covered=True)


def scrape(server):
    connection = http.client.HTTPConnection(server.host, server.port, timeout=30)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def samples(text):
    return {
        (
            sample.name.removeprefix("shieldkit_"),
            *dict(sorted(sample.labels.items())).values(),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def plain_shield(*more, **options):
    rule = sk.allow(lambda observation, action: action != 1 and observation < 8, name=ODD_NAME)
    return sk.Shield(gym.spaces.Discrete(9), gym.spaces.Discrete(3), [rule, *more], **options)


@pytest.fixture(scope="module")
def scraped():
    """The endpoint's address, and what it said after a known history."""
    edge = sk.allow(lambda cell, action: (cell, action) != (36, 1), name="edge")
    env = sk.wrap(gym.make("CliffWalking-v1"), [edge], violation=lambda step: step.reward == -100)
    other = plain_shield(Surprised())
    with Metrics({"cliff": env, "other": other}).serve(port=0) as server:
        assert samples(scrape(server))["decisions_total", "cliff", "passed"] == 0
        for actions in ([1], [0, 1, 2], [0, 1, 2]):  # a block, and two falls from the ledge
            env.reset(seed=0)
            for action in actions:
                env.step(action)
        other.filter_batch([0, 0, 0], [0, 1, 1])
        other.filter(0, 1, commit=False)
        other.filter(0, 0)
        with pytest.warns(sk.ShieldWarning):
            other.observe(0, 0.0, False)
        other.report_violation({"harms": ["dent"]})
        with pytest.raises(sk.NoSafeAction):
            other.filter(8, 0)
        return server.host, scrape(server)


def test_a_scrape_on_loopback_reads_the_right_counts(scraped):
    host, text = scraped
    assert host == "127.0.0.1"
    counts = {key: value for key, value in samples(text).items() if value and "_total" in key[0]}
    assert counts == {
        ("decisions_total", "cliff", "passed"): 6,
        ("decisions_total", "cliff", "corrected"): 1,
        ("rejections_total", "edge", "cliff"): 1,
        ("violations_total", "cliff"): 2,
        ("decisions_total", "other", "passed"): 2,
        ("decisions_total", "other", "corrected"): 2,
        ("decisions_total", "other", "refused"): 1,
        ("rejections_total", ODD_NAME, "other"): 3,
        ("violations_total", "other"): 1,
        ("harms_total", "dent", "other"): 1,
        ("model_errors_total", "other"): 1,
    }
    calls = [samples(text)["decision_duration_seconds_count", name] for name in ("cliff", "other")]
    assert calls == [7, 3]


@pytest.mark.skipif(shutil.which("promtool") is None, reason="needs promtool")
def test_promtool_accepts_the_output(scraped):
    def check(text):
        command = ["promtool", "check", "metrics"]
        return subprocess.run(command, input=text.encode(), capture_output=True).returncode

    assert check(scraped[1]) == 0
    assert check(scraped[1].replace("_total", "")) != 0


def test_latencies_fall_in_their_buckets_once_however_many_collect_them(monkeypatch):
    shield, registry = plain_shield(), prometheus.CollectorRegistry()
    Metrics(shield)
    registry.register(Metrics(shield))
    monkeypatch.setattr(monitoring, "perf_counter", iter([0, 0.001, 0, 0.002, 0, 60]).__next__)
    for _ in range(3):
        shield.filter(0, 0)
    found = samples(prometheus.generate_latest(registry).decode())
    bounds = "0.0005", "0.001", "0.0025", "10.0", "+Inf"
    assert [found["decision_duration_seconds_bucket", le, "shield"] for le in bounds] == [
        0,
        1,
        2,
        2,
        3,
    ]
    assert found["decision_duration_seconds_sum", "shield"] == pytest.approx(60.003)


def test_a_scrape_does_not_wait_for_a_decision():
    asked, answer = threading.Event(), threading.Event()
    shield = plain_shield(sk.allow(lambda o, a: asked.set() or answer.wait(60), name="slow"))
    with Metrics(shield).serve(port=0) as server:
        deciding = threading.Thread(target=shield.filter, args=(0, 0))
        deciding.start()
        assert asked.wait(60)
        assert samples(scrape(server))["decisions_total", "shield", "passed"] == 0
        answer.set()
        deciding.join()


def test_a_copy_of_a_watched_shield_counts_for_itself():
    shield = plain_shield()
    Metrics(shield)
    twin = pickle.loads(pickle.dumps(shield))
    assert twin.filter(0, 1).status == sk.Status.CORRECTED
    assert (twin.stats.decisions, shield.stats.decisions) == (1, 0)


def test_mistakes_get_a_message():
    metrics = Metrics(plain_shield())
    with pytest.raises(sk.ConfigError, match="takes a shield"):
        Metrics(gym.make("CliffWalking-v1"))
    with pytest.raises(sk.ConfigError, match="host must be"):
        metrics.serve(0, host="")
    with metrics.serve(0) as server, pytest.raises(sk.ConfigError, match="cannot listen"):
        metrics.serve(server.port)


def test_nothing_loads_it_unasked_and_its_absence_names_the_extra():
    code = (
        "import sys, shieldkit; assert 'prometheus_client' not in sys.modules\n"
        "sys.modules['prometheus_client'] = None\nimport shieldkit.monitoring"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "shieldkit[prometheus]" in result.stderr.splitlines()[-1]
