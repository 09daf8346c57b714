import errno
import gc
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.rotation import PartNumbers
from shieldkit.audit.write import shared_file, syncing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
resource = pytest.importorskip("resource")
FORK = multiprocessing.get_context("fork")


def blocked(log):
    return [r["observation"] for r in audit.Log(log) if r["event"] == "intervention"]


def in_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start()
    return child


def succeeded(child):
    child.join(60)
    return child.exitcode == 0


def test_every_executed_intervention_outlives_fifty_kills(log, shield_for):
    executed = FORK.RawArray("q", 50)  # shared memory, which the child writes as it acts
    moments = random.Random(0)

    def act(life):
        shield = shield_for(sk.Audit(log, max_bytes=200_000))
        size = 1 + 40 * (life % 2)  # a batch spans pages, so a kill can tear it
        while True:
            first = life * 10**7 + executed[life]
            if size == 1:
                shield.filter(first, 1)
            else:
                shield.filter_batch(first + np.arange(size), np.ones(size, int))
            executed[life] += size

    shield_for(log).filter_batch([0], [0])  # so that no child has anything to import
    for pair in range(0, 50, 2):  # two at a time, so that one's line can run on from a torn one
        children = {life: in_child(act, life) for life in (pair, pair + 1)}
        while any(not executed[life] and child.is_alive() for life, child in children.items()):
            time.sleep(0.001)
        for child in moments.sample(list(children.values()), 2):
            time.sleep(moments.uniform(0, 0.004))
            os.kill(child.pid, signal.SIGKILL)
        for child in children.values():
            child.join()
            assert child.exitcode == -signal.SIGKILL

    expected = {life * 10**7 + at for life in range(50) for at in range(executed[life])}
    assert min(executed) > 0
    assert expected <= set(blocked(log))
    result = audit.summary(log)
    assert result.damage.count <= 50
    assert not result.exact
    verified = audit.verify(log)
    assert (verified.status, verified.breaks) == ("unfinished", [])
    assert sum(not run["finished"] for run in verified.runs) >= 50


def test_a_torn_last_line_is_ended_and_kept(log, shield_for):
    with shield_for(log) as shield:
        shield.filter(1, 1)
    torn = log.read_bytes()[:-20]
    log.write_bytes(torn)
    shield_for(log).filter(2, 1)
    assert log.read_bytes().startswith(torn + b"\n")
    assert blocked(log) == [1, 2]
    assert [line["line"] for line in audit.summary(log).damage.lines] == [3]


@pytest.mark.parametrize("size", [1, 3])
def test_a_line_torn_by_another_process_swallows_no_record(log, shield_for, size):
    shield = shield_for(log)
    with log.open("ab") as other:
        other.write(b'{"event":"interven')
    shield.filter_batch(range(size), [1] * size)
    assert blocked(log) == list(range(size))
    assert audit.summary(log).damage.count == 1


@pytest.mark.parametrize("max_bytes", [None, 30_000])
def test_forked_writers_share_a_file(log, shield_for, records, max_bytes):
    shield = shield_for(sk.Audit(log, max_bytes=max_bytes))
    shield.filter(0, 1)
    together = FORK.Barrier(4)

    def work(worker):
        together.wait(60)
        for at in range(0, 600, 20):
            shield.filter_batch(worker * 1000 + at + np.arange(19), [1] * 19)
            shield.filter(worker * 1000 + at + 19, 1)
            shield.filter(0, 0)
        shield.close()

    children = [in_child(work, worker) for worker in (1, 2, 3)]
    work(4)
    assert all(map(succeeded, children))
    expected = [0, *(worker * 1000 + at for worker in (1, 2, 3, 4) for at in range(600))]
    assert sorted(blocked(log)) == expected
    result = audit.summary(log)
    assert sorted(run["decisions"] for run in result.by_run) == [630, 630, 630, 631]
    assert (result.damage.count, result.exact) == (0, True)
    assert (len(result.files) > 10) == bool(max_bytes)
    assert audit.verify(log)


def test_each_rotated_file_reads_alone(log, shield_for, records, tmp_path):
    with shield_for(sk.Audit(log, max_bytes=3000)) as shield:
        for at in range(60):
            shield.filter(at, at % 2)
    files = audit.Log(log).files
    assert [file.name for file in files[:2]] == [
        "audit.part-000001.jsonl",
        "audit.part-000002.jsonl",
    ]
    assert blocked(log) == list(range(1, 60, 2))
    assert audit.summary(log).decisions == 60
    for file in files:
        assert records(file)[0]["event"] == "start"
        assert file.stat().st_size < 3600
    alone = audit.summary(files[1])
    assert alone.decisions == 2 * alone.interventions - 1 > 0  # its first and last are blocks


def test_rotation_never_takes_the_name_of_a_compressed_file(log, shield_for):
    log.with_name("audit.part-000007.jsonl.gz").touch()
    shield_for(sk.Audit(log, max_bytes=1)).filter(0, 1)
    assert log.with_name("audit.part-000008.jsonl").exists()


@pytest.fixture
def synced(log, monkeypatch):
    """What each `os.fsync` was for: "folder", or the observations that the log then held."""
    calls = []

    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), log.parent.stat()):
            calls.append("folder")
        elif log.exists() and os.path.samestat(os.fstat(descriptor), log.stat()):
            calls.append(blocked(log))

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


def test_fsync_comes_after_the_write_and_before_the_release(log, shield_for, synced):
    shield = shield_for(sk.Audit(log, fsync=True))
    shield.filter(5, 1)
    assert synced == [[], "folder", [5]]


@pytest.mark.parametrize("forked", [False, True])
def test_by_default_the_background_syncs_an_idle_log_and_its_folder(
    log, shield_for, synced, forked
):
    def wait():
        shield.filter(5, 1)
        deadline = time.monotonic() + 30
        while not ([5] in synced and "folder" in synced):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    shield = shield_for(log)
    assert succeeded(in_child(wait)) if forked else wait() is None
    shield.filter(6, 1)
    shield.close()
    assert [5, 6] in synced


def test_a_sync_that_fails_in_the_background_stops_the_next_release(log, shield_for, monkeypatch):
    def fail(descriptor):
        if os.path.samestat(os.fstat(descriptor), log.stat()):
            raise OSError(errno.EIO, "Input/output error")

    with shield_for(log) as shield:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            with pytest.raises(sk.AuditError, match="Input/output"):  # noqa: PT012
                for _ in range(2):
                    shield.filter(0, 1)
                    syncing.sync_all()
        shield.filter(1, 1)
    assert audit.verify(log)


@pytest.mark.parametrize("arrived", [0, 1, 3])
def test_an_interrupted_write_does_not_break_the_chain(log, shield_for, monkeypatch, arrived):
    real = shared_file.AppendedFile.write

    def interrupted(file, lines):
        real(file, b"".join(lines.splitlines(keepends=True)[:arrived]))
        raise KeyboardInterrupt

    with shield_for(log) as shield:
        with monkeypatch.context() as patch:
            patch.setattr(shared_file.AppendedFile, "write", interrupted)
            for _ in range(3):
                with pytest.raises(KeyboardInterrupt):
                    shield.filter_batch([1, 2, 3], [1, 1, 1])
        shield.filter(4, 1)
    assert audit.verify(log, expect=shield.audit_head)
    assert blocked(log) == [*[1, 2, 3][:arrived], 4]


def test_a_disk_that_fills_stops_the_step_until_there_is_room(log):
    def drive():
        rule = sk.allow(lambda cell, action: action != 1, name="no_one")
        env = sk.wrap(gym.make("CliffWalking-v1", max_episode_steps=99), [rule], audit=log)
        env.reset(seed=0)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 50, limits[1]))
        for _ in range(2):  # a part of the record fits, and then nothing does
            with pytest.raises(sk.AuditError, match="audit.jsonl") as caught:
                env.step(1)
            assert caught.value.decision.status == sk.Status.CORRECTED
        assert env.get_wrapper_attr("_elapsed_steps") == env.shield.stats.decisions == 0
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        env.step(1)
        env.close()

    assert succeeded(in_child(drive))
    result = audit.summary(log)
    assert (result.decisions, result.interventions, result.damage.count) == (1, 1, 1)
    assert (audit.verify(log).breaks, audit.verify(log).torn) == ([], 1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always full device")
def test_a_full_disk_raises_despite_a_fallback_but_only_warns_in_shadow(shield_for):
    with pytest.raises(sk.AuditError, match="No space left"):
        shield_for("/dev/full", fallback=0)
    with pytest.warns(sk.ShieldWarning, match="No space left"):
        shield = shield_for("/dev/full", shadow=True)
    assert shield.filter(0, 1).action == 1
    with pytest.raises(sk.AuditError, match="No space left"):
        shield.close()


def test_a_pipe_can_be_the_log(shield_for, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with shield_for(tmp_path / "pipe") as shield:
        shield.filter(0, 1)
    assert os.read(reader, 10_000).count(b"\n") == 3
    os.close(reader)


def test_a_copy_is_a_run_of_its_own_and_ends_when_it_is_dropped(log, shield_for, records):
    shield = shield_for(log)
    shield.filter(1, 1)
    twin, quiet, _unused = (pickle.loads(pickle.dumps(shield)) for _ in range(3))
    assert twin.filter(2, 1).action == shield.filter(2, 1).action
    quiet.filter(3, 0)
    del shield, twin, quiet, _unused
    gc.collect()
    result = audit.summary(log)
    counts = sorted((run["decisions"], run["interventions"]) for run in result.by_run)
    assert (counts, result.exact) == ([(1, 0), (1, 1), (2, 2)], True)
    assert Counter(r["event"] for r in records(log)) == {"start": 3, "intervention": 3, "end": 3}


def test_a_used_shield_logs_on_in_a_spawned_worker(log, shield_for):
    shield = shield_for(log)
    shield.filter(1, 1)
    child = multiprocessing.get_context("spawn").Process(target=shield.filter, args=(2, 1))
    child.start()
    assert succeeded(child)
    assert blocked(log) == [1, 2]


def test_a_closed_shield_can_go_on(log, shield_for, records):
    shield = shield_for(log)
    for _ in range(2):
        shield.filter(0, 1)
        shield.close()
        shield.close()
    assert [r["decisions"] for r in records(log, "end")] == [[1], [2]]
    assert audit.summary(log).decisions == 2
    assert audit.verify(log)


def test_a_shield_that_is_collected_during_a_rotation_does_not_deadlock(log, shield_for):
    def rotate_twice():
        signal.alarm(20)
        dropped, kept = ([shield_for(sk.Audit(log, max_bytes=5000))] for _ in range(2))
        dropped[0].filter(0, 1)
        rotate = PartNumbers.rotate

        def interrupted(*arguments):
            dropped.clear()
            gc.collect()
            rotate(*arguments)

        PartNumbers.rotate = interrupted
        for at in range(1, 25):
            kept[0].filter(at, 1)
        kept[0].close()

    assert succeeded(in_child(rotate_twice))
    assert blocked(log) == list(range(25))
    assert audit.verify(log)


def test_a_dropped_shield_does_not_bring_back_a_removed_folder(tmp_path, shield_for):
    shield = shield_for(tmp_path / "scratch" / "audit.jsonl")
    shield.filter(0, 1)
    shutil.rmtree(tmp_path / "scratch")
    del shield
    gc.collect()
    assert not (tmp_path / "scratch").exists()


def test_the_background_ends_with_the_last_log_and_comes_back(log, shield_for):
    def twice():
        syncing.INTERVAL = 0.01
        for _ in range(2):
            with shield_for(log):
                (thread,) = set(threading.enumerate()) - {threading.current_thread()}
            thread.join(20)
            assert not thread.is_alive()

    assert succeeded(in_child(twice))
