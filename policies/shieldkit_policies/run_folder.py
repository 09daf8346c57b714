"""One seed's files: its agent, its checkpoint and its metrics."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from shieldkit import ConfigError, InvalidInput
from shieldkit.files import atomic_write
from shieldkit.model_files import load_model, model_kind
from shieldkit_policies.episodes import Episode
from shieldkit_policies.learner import FORMAT, Learner

METRICS_FORMAT = 1


class RunFolder:
    """The folder `seed-N` in `out`. Nothing is written to it until the first `save`."""

    def __init__(self, out: Path, seed: int) -> None:
        self.seed, self.path = seed, out / f"seed-{seed}"
        self.agent = self.path / "agent.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self._written: int | None = None

    def require_free(self, resume: bool) -> None:
        """Refuse to go where an earlier run would be overwritten."""
        if self.checkpoint.exists():
            if not resume:
                raise ConfigError(
                    f"{self.path} holds a run already; add --resume to go on with it, or choose "
                    "another --out"
                )
        elif self.agent.exists() or self.metrics.exists():
            raise ConfigError(f"{self.path} holds a run with no checkpoint; choose another --out")

    def require_task(self, task: dict[str, Any]) -> None:
        """Refuse a task other than the one that was trained here, if any was."""
        file = self.agent if self.agent.exists() else self.checkpoint
        if not file.exists():
            return
        notes = load_model(file, model_kind(file), FORMAT).metadata.get("metadata", {})
        earlier = notes.get("task", task)
        for key, value in task.items():
            if earlier.get(key) != value:
                raise ConfigError(
                    f"{self.path} was trained with {key} = {earlier.get(key)}, and this run has "
                    f"{value}; repeat the first command, or choose another --out"
                )

    def save(self, agent: Learner[Any]) -> None:
        """Write all three files."""
        agent.save(self.checkpoint, checkpoint=True)
        agent.save(self.agent)
        if self._written is None:
            # Episodes after an earlier checkpoint were lost with the process that played them.
            with atomic_write(self.metrics) as file:
                file.write(_lines(agent, 0))
            self._written = len(agent.episodes)
        self.append_metrics(agent)

    def append_metrics(self, agent: Learner[Any]) -> None:
        """Add the episodes that have ended since the last write."""
        if self._written is not None and self._written < len(agent.episodes):
            with self.metrics.open("ab") as file:
                file.write(_lines(agent, self._written))
            self._written = len(agent.episodes)

    def episodes(self) -> list[Episode]:
        """Read the metrics back. Violations that nobody counted are 0."""
        # Another process may be in the middle of the last line.
        *lines, _ = self.metrics.read_bytes().split(b"\n")
        try:
            records = [json.loads(line) for line in lines if line.strip()]
            return [Episode._make(r[field] or 0 for field in Episode._fields) for r in records]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InvalidInput(
                f"{self.metrics} is damaged ({error!r}); --resume with --seed {self.seed} writes "
                "it again"
            ) from error


def folders_in(out: Path) -> list[RunFolder]:
    """Return the folders of all seeds that have been trained into `out`, by any command."""
    names = (re.fullmatch(r"seed-(0|[1-9][0-9]*)", path.name) for path in out.glob("seed-*"))
    return [RunFolder(out, seed) for seed in sorted(int(name[1]) for name in names if name)]


def _lines(agent: Learner[Any], first: int) -> bytes:
    unknown = {"violations": None} if agent.violations is None else {}
    head = {"format": METRICS_FORMAT, "seed": agent.seed}
    return b"".join(
        json.dumps(head | {"episode": number} | episode._asdict() | unknown).encode() + b"\n"
        for number, episode in enumerate(agent.episodes[first:], first)
    )
