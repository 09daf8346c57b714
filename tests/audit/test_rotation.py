"""Logs that are moved, deleted, rotated and archived while they are written."""

import gzip
import multiprocessing
import os
import re
import shutil
import stat
import subprocess
import time
from pathlib import Path

import pytest

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.write import moves, shared_file

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
pytest.importorskip("fcntl")
FORK = multiprocessing.get_context("fork")
LOGROTATE = shutil.which("logrotate") or shutil.which("logrotate", path="/usr/sbin")
needs_logrotate = pytest.mark.skipif(LOGROTATE is None, reason="needs logrotate")


def blocked(log):
    return [r["observation"] for r in audit.Log(log) if r["event"] == "intervention"]


def archive(path, name):
    moved = path.rename(path.with_name(name))
    path.with_name(f"{name}.gz").write_bytes(gzip.compress(moved.read_bytes()))
    moved.unlink()


@pytest.fixture(params=["looking", "watching"])
def noticing(request, monkeypatch):
    """Each of the two ways to notice a move, with no help from the look once a second."""
    monkeypatch.setattr(shared_file, "_WATCH_AFTER", 0 if request.param == "watching" else 10**9)
    monkeypatch.setattr(shared_file, "_LOOK_EVERY", 1e9)
    monkeypatch.setattr(shared_file, "_GRACE", 0)


@pytest.mark.parametrize("how", ["deleted", "archived", "replaced", "its folder moved"])
def test_the_very_next_record_goes_to_the_path(tmp_path, shield_for, noticing, how):
    log = tmp_path / "logs" / "today" / "audit.jsonl"
    shields = [shield_for(log), shield_for(log)]
    for round in range(3):
        if how == "deleted":
            log.unlink()
        elif how == "its folder moved":
            (tmp_path / "logs").rename(tmp_path / f"old{round}")
        else:
            archive(log, f"audit.jsonl.{9 - round}")
            if how == "replaced":
                log.touch()
        for shield in shields:
            shield.filter_batch([round, round], [1, 1])
            shield.filter(round, 1)
        assert log.read_bytes().count(b'"observation":%d' % round) == 6
    for shield in shields:
        shield.close()
    result = audit.verify(tmp_path)
    assert {found.kind for found in result.breaks} == ({"removed"} if how == "deleted" else set())
    assert len(blocked(tmp_path)) == (6 if how == "deleted" else 18)


def test_a_log_still_follows_moves_without_inotify(log, shield_for, noticing, monkeypatch):
    monkeypatch.setattr(moves._Events, "drain", lambda self: False)
    shield = shield_for(log)
    log.unlink()
    shield.filter(1, 1)
    assert blocked(log) == [1]


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_write_that_an_archive_may_lack_is_repeated_and_read_once(
    log, shield_for, records, noticing, monkeypatch, kept
):
    class Overtaken:
        """A file that is archived, with only some of a write, while that write is under way."""

        def __getattr__(self, name):
            return getattr(real, name)

        def write(self, lines):
            early = b"".join(lines.splitlines(keepends=True)[:kept])
            real.write(early)
            archive(log, "audit.jsonl.1")
            return len(early) + real.write(lines[len(early) :])

    monkeypatch.setattr(shared_file, "_TOO_SHORT_TO_ARCHIVE", 0)
    with shield_for(log) as shield:
        file = shield._gate.log._run._sink.file
        real, file._file = file._file, Overtaken()
        shield.filter_batch([1, 2, 3], [1, 1, 1])
        shield.filter(4, 1)
    assert [r.get("repeats") for r in records(log, "intervention")] == [1, 2, 3, None]
    assert blocked(log) == [1, 2, 3, 4]
    assert audit.verify(log)


def test_archived_parts_never_have_their_names_used_again(tmp_path, shield_for):
    log, store = tmp_path / "live" / "audit.jsonl", tmp_path / "store"
    store.mkdir()
    for life in range(3):
        with shield_for(sk.Audit(log, max_bytes=3000)) as shield:
            for at in range(20):
                shield.filter(20 * life + at, 1)
                for part in log.parent.glob("audit.part-*"):
                    assert not (store / part.name).exists()
                    part.rename(store / part.name)
    log.rename(store / log.name)
    result = audit.summary(store)
    assert (result.interventions, result.decisions, result.chain) == (60, 60, "intact")
    assert len(result.files) > 6


@pytest.mark.parametrize("max_bytes", [None, 2500])
def test_a_log_that_rotates_while_it_is_verified_is_not_broken(log, shield_for, max_bytes):
    def go_on(fraction=None):
        for at in range(10):
            shield.filter(at, 1)
        if max_bytes is None:  # as logrotate does it
            for age in range(20, 0, -1):
                if (old := Path(f"{log}.{age}.gz")).exists():
                    old.rename(f"{log}.{age + 1}.gz")
            archive(log, "audit.jsonl.1")
            shield.filter(0, 1)

    with shield_for(sk.Audit(log, max_bytes=max_bytes)) as shield:
        go_on()
        go_on()
        head = shield.audit_head
        assert audit.verify(log, expect=head, progress=go_on).status == "unfinished"


def test_no_decision_lists_the_folder(log, shield_for, monkeypatch):
    log.with_name("audit.part-010000.jsonl").touch()
    shield = shield_for(sk.Audit(log, max_bytes=1))
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, None)
        for at in range(40):
            shield.filter(at, 1)
    assert log.with_name("audit.part-010040.jsonl").exists()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_each_new_file_has_the_mode_of_the_last(log, shield_for, mode):
    with shield_for(sk.Audit(log, max_bytes=3000)) as shield:
        log.chmod(mode)
        for at in range(20):
            shield.filter(at, 1)
        log.unlink()
        shield.filter(0, 1)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in log.parent.iterdir()]
    assert len(modes) > 3 and set(modes) == {mode}


def rotated_while_written(log, shield_for, directives, times):
    """Run logrotate over two busy processes. Return the observations that they logged."""
    config = log.with_name("logrotate.conf")
    config.write_text(f'"{log}" {{\nrotate 99\n' + "\n".join(directives.split(",")) + "\n}\n")
    config.chmod(0o644)
    counts, stop = FORK.RawArray("q", 2), FORK.RawValue("b")

    def work(worker):
        with shield_for(log) as shield:
            while not stop.value:
                shield.filter(worker * 10**7 + counts[worker], 1)
                counts[worker] += 1
                time.sleep(0.0002)

    shield_for(log).close()
    children = [FORK.Process(target=work, args=(worker,)) for worker in range(2)]
    for child in children:
        child.start()
    try:
        for _ in range(times):
            before = list(counts)
            while any(counts[i] < before[i] + 3 for i in range(2) if children[i].is_alive()):
                time.sleep(0.001)
            state = log.with_name("state")
            subprocess.run([LOGROTATE, "--force", "--state", state, config], timeout=60)
    finally:
        stop.value = True
        for child in children:
            child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    assert len(audit.Log(log).files) > times
    return [worker * 10**7 + at for worker in range(2) for at in range(counts[worker])]


@needs_logrotate
@pytest.mark.parametrize(
    "directives",
    ["create", "create,compress", "create,compress,delaycompress", "nocreate,compress"],
)
def test_logrotate_loses_no_record(log, shield_for, noticing, directives, monkeypatch):
    monkeypatch.setattr(shared_file, "_GRACE", 0.01 if "nocreate" in directives else 30)
    written = rotated_while_written(log, shield_for, directives, 5)
    assert sorted(blocked(log)) == written
    assert audit.verify(log)


@needs_logrotate
def test_verify_names_just_what_copytruncate_loses(log, shield_for):
    written = rotated_while_written(log, shield_for, "copytruncate", 12)
    lost, result = set(written) - set(blocked(log)), audit.verify(log)
    assert {found.kind for found in result.breaks} <= {"removed", "changed", "added"}
    files = audit.Log(log).files
    held = set(
        re.findall(rb'"run":"(\w+)".*"seq":(\d+),.*"\}\n', b"".join(map(Path.read_bytes, files)))
    )
    missing = {
        (run["run"], seq)
        for run in result.runs
        for seq in range(int(run["head"].split(":")[1]))
        if (run["run"].encode(), b"%d" % seq) not in held
    }
    named = {(b.run, b.seq + at) for b in result.breaks if b.run for at in range(b.count)}
    assert named == missing and len(named) >= len(lost)


def test_a_truncated_log_gets_a_start_record_again(log, shield_for, records, monkeypatch):
    monkeypatch.setattr(shared_file, "_LOOK_EVERY", -1.0)
    with shield_for(log) as shield:
        shield.filter(1, 1)
        shutil.copy(log, f"{log}-20260301")
        shield.filter(2, 1)
        os.truncate(log, 0)
        shield.filter(3, 1)
    assert records(log)[0]["event"] == "start"
    assert [(b.kind, b.seq, b.count) for b in audit.verify(log).breaks] == [("removed", 2, 1)]
