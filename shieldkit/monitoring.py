"""Shields' counts and latencies as Prometheus metrics. It needs the `prometheus` extra."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate
from time import perf_counter
from typing import Any, Self

from shieldkit.audit.encoding import plain
from shieldkit.errors import ConfigError
from shieldkit.kernel.gate import Gate
from shieldkit.shield import Shield
from shieldkit.spaces.numbers import show

try:
    from prometheus_client import CollectorRegistry, start_http_server
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ImportError as error:
    raise ImportError(
        "shieldkit.monitoring needs prometheus-client; pip install 'shieldkit[prometheus]'"
    ) from error

__all__ = ["Metrics", "MetricsServer"]

#: The latency histogram's upper bounds, in seconds: 5 µs, 10 µs, 25 µs and so on, up to 10 s.
BUCKETS = tuple(float(f"{step}e{power}") for power in range(-6, 1) for step in (2.5, 5, 10))[1:]


class Metrics(Collector):
    """A Prometheus collector. Call `serve`, or register it with a registry of your own.

    Each metric's name begins with `shieldkit_`, and each has the label `shield`.

    | Metric | Other label | Counts |
    |---|---|---|
    | `decisions_total` | `status` | Decisions. Each row of a batch is one. |
    | `rejections_total` | `constraint` | Rejected proposals. One may count under several. |
    | `violations_total` | | Steps that really were unsafe. |
    | `harms_total` | `harm` | Those with a named harm. |
    | `model_errors_total` | | Outcomes that contradicted a constraint's model. |
    | `late_decisions_total` | | Decisions that the deadline cut short, or that missed it. |
    | `overrides_total`, `updates_total` | | Overrides and updates. |
    | `decision_duration_seconds` | `le` | A histogram of calls. A batch is one call. |

    The counters are the shield's `stats`, so they include what came before. The histogram begins
    now, and covers waiting for other threads, deciding and logging. A scrape never waits for a
    decision. A shield in another process needs its own `Metrics` and its own port.

    Args:
        shields: A shield, or several by the name that their `shield` label is to have. A wrapped
            environment or a guard stands for its shield.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from prometheus_client import CollectorRegistry
        >>> from shieldkit.monitoring import Metrics
        >>> env = sk.wrap(gym.make("CliffWalking-v1"), [sk.allow(lambda cell, move: move != 1)])
        >>> registry = CollectorRegistry()
        >>> registry.register(Metrics({"cliff": env}))
        >>> _ = env.reset(seed=0), env.step(1)
        >>> labels = {"shield": "cliff", "status": "corrected"}
        >>> registry.get_sample_value("shieldkit_decisions_total", labels)
        1
    """

    def __init__(self, shields: Any) -> None:
        named = shields if isinstance(shields, Mapping) else {"shield": shields}
        self._timers = {_label(name): _Timer.of(_shield(given)) for name, given in named.items()}
        if not named or len(self._timers) < len(named):
            raise ConfigError("Metrics: give one shield or more, each with a name of its own")

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics as they stand."""

        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"shieldkit_{name}", meaning, labels=["shield", *labels])

        decisions = counter("decisions", "Decisions, by what became of the proposal.", "status")
        rejections = counter("rejections", "Proposals that a constraint rejected.", "constraint")
        violations = counter("violations", "Steps that really were unsafe.")
        harms = counter("harms", "Steps that really did a named harm.", "harm")
        model_errors = counter("model_errors", "Outcomes that contradicted a constraint's model.")
        late = counter(
            "late_decisions", "Decisions that the deadline cut short, or that missed it."
        )
        overrides = counter("overrides", "Steps in which someone else acted.")
        updates = counter("updates", "Updates of parameters or constraints.")
        latency = HistogramMetricFamily(
            "shieldkit_decision_duration_seconds",
            "The time to decide and log one proposal or one batch.",
            labels=["shield"],
        )
        bounds = [*map(floatToGoString, BUCKETS), "+Inf"]
        for name, timer in self._timers.items():
            stats = timer.gate.stats
            for status, count in stats.by_status.items():
                decisions.add_metric([name, status.name.lower()], count)
            for constraint, count in stats.by_constraint.copy().items():
                rejections.add_metric([name, _label(constraint)], count)
            violations.add_metric([name], stats.violations)
            for harm, count in stats.by_harm.copy().items():
                harms.add_metric([name, _label(harm)], count)
            model_errors.add_metric([name], stats.model_errors)
            late.add_metric([name], stats.late)
            overrides.add_metric([name], stats.overrides)
            updates.add_metric([name], stats.updates)
            buckets = list(zip(bounds, accumulate(timer.counts.copy()), strict=True))
            latency.add_metric([name], buckets, timer.seconds)
        yield from (decisions, rejections, violations, harms, model_errors)
        yield from (late, overrides, updates, latency)

    def serve(self, port: int = 9464, host: str = "127.0.0.1") -> MetricsServer:
        """Serve these metrics, and no others, at `/metrics` from a thread.

        Args:
            port: The port. 0 takes any that is free.
            host: The address to listen on. The server has no password and no TLS, so give another
                only on a network that you trust.
        """
        if type(port) is not int or not 0 <= port < 2**16:
            raise ConfigError(f"Metrics: port must be from 0 to 65535; received {show(port)}")
        if not isinstance(host, str) or not host.strip():
            raise ConfigError(f"Metrics: host must be a name or an address; received {show(host)}")
        registry = CollectorRegistry(auto_describe=True)
        registry.register(self)
        try:
            return MetricsServer(*start_http_server(port, host, registry))
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or error
            raise ConfigError(f"Metrics: cannot listen on {host}, port {port}: {why}") from error


class MetricsServer:
    """A running endpoint. Close it, or use it in a `with` block.

    Attributes:
        host: The address that it listens on.
        port: Its port.
    """

    def __init__(self, server: Any, thread: Any) -> None:
        self._server, self._thread = server, thread
        self.host: str = server.server_address[0]
        self.port: int = server.server_address[1]

    def close(self) -> None:
        """Stop serving."""
        if self._thread.is_alive():  # in a forked child it is not, and shutdown would wait for ever
            self._server.shutdown()
            self._thread.join()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Timer:
    """Stands in front of one gate's `release`, so that a shield without metrics pays nothing."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.counts = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0

    @classmethod
    def of(cls, shield: Shield) -> _Timer:
        gate = shield._gate
        with gate.lock:
            if not isinstance(timer := gate.release, _Timer):
                gate.release = timer = cls(gate)  # type: ignore[method-assign]
        return timer

    def __call__(self, inputs: Any, commit: bool) -> Any:
        began = perf_counter()
        with self.gate.lock:
            try:
                return type(self.gate).release(self.gate, inputs, commit)
            finally:
                if commit:
                    seconds = perf_counter() - began
                    self.counts[bisect_left(BUCKETS, seconds)] += 1
                    self.seconds += seconds


def _shield(given: Any) -> Shield:
    shield = getattr(given, "shield", given)
    if not isinstance(shield, Shield):
        raise ConfigError(
            "Metrics takes a shield, what sk.wrap returned, a guard, or a dict of those by name; "
            f"received {show(given)}"
        )
    return shield


def _label(name: object) -> str:
    text: str = plain(str(name))
    return text
