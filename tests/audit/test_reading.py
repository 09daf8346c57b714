import gzip
import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import gymnasium as gym
import pytest

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.read import log as reading

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-format-1.jsonl"


@pytest.fixture
def lines(log, shield_for):
    """A start, five interventions and an end."""
    with shield_for(log) as shield:
        for at in range(5):
            shield.filter(at, 1)
    return log.read_bytes().splitlines(keepends=True)


def test_a_log_of_format_1_still_opens(records, tmp_path):
    events = {record["event"] for record in records(FIXTURE)}
    assert len(events) == 8 and events < set(audit.schema()["properties"]["event"]["enum"])
    result = audit.summary(FIXTURE)
    assert (result.decisions, result.interventions, result.damage.count) == (5, 2, 0)
    assert (result.violations, result.violations_passed, result.model_errors) == (1, 1, 1)
    assert "edge" in str(audit.explain(FIXTURE))
    edge = sk.allow(lambda cell, action: (cell, action) != (36, 1), name="edge")
    replayed = audit.replay(FIXTURE, [edge], gym.make("CliffWalking-v1"))
    assert (replayed.replayed, replayed.changed, replayed.complete) == (5, 0, True)
    assert "CliffWalking-v1" in audit.report(FIXTURE, tmp_path / "r.html").read_text("utf-8")


def test_a_log_of_format_2_still_opens_and_verifies(records, tmp_path, monkeypatch):
    path = FIXTURE.with_name("audit-format-2.jsonl")
    listed = records(path)
    running = records(FIXTURE.with_name("audit-format-2-updates.jsonl"))
    events = {record["event"] for record in listed + running}
    assert events == set(audit.schema()["properties"]["event"]["enum"])
    assert {"follows", "previous", "failed", "names", "broken", "harms"} <= set().union(*listed)
    monkeypatch.setenv("AUDIT_KEY", "the key of the format 2 fixture")
    head = "c36d26ef7669:5:c0f9534853fdbda71df565cd68112477520d68e5317df7164e12185faa3eccc3"
    verified = audit.verify(path, key_env="AUDIT_KEY", expect=head)
    assert (verified.status, [run["records"] for run in verified.runs]) == ("intact", [6, 14])
    result = audit.summary(path)
    assert (result.decisions, result.interventions, result.damage.count) == (7, 3, 0)
    assert (result.by_status["relaxed"], result.violations, result.model_errors) == (1, 2, 1)
    words = str(audit.explain(path, status="relaxed"))
    assert "110 kW" in words and "overload" in words
    assert audit.replay(path, [], run="c36d").newly_allowed == 2
    edge = sk.allow(lambda cell, action: (cell, action) != (36, 1), name="edge")
    replayed = audit.replay(path, [edge], gym.make("CliffWalking-v1"), run="last")
    assert (replayed.replayed, replayed.changed, replayed.complete) == (4, 0, True)
    assert "import" in audit.report(path, tmp_path / "r.html").read_text("utf-8")


def test_damaged_lines_are_numbered_and_the_rest_is_kept(log, lines):
    lines[2] = lines[2][:40] + b"\n"
    lines[4:4] = [b"\xff\x00\x00\n", b"\n", b"[1, 2]\n", b'{"event": "intervention"}\n']
    log.write_bytes(b"".join(lines))
    result = audit.summary(log)
    assert [(line["file"], line["line"]) for line in result.damage.lines] == [
        (str(log), number) for number in (3, 5, 7, 8)
    ]
    assert (result.interventions, result.decisions) == (4, 5)


@pytest.mark.parametrize("wrong", [None, "x", -1.5, [[]], {"a": 1}])
def test_no_edit_of_a_value_crashes_a_tool(log, tmp_path, wrong):
    originals = [json.loads(line) for line in FIXTURE.read_text().splitlines()]
    kinds = {record["event"]: record for record in originals}
    edited = [
        record | {"run": f"{event}{key}", key: wrong} if event == "start" else record | {key: wrong}
        for event, record in kinds.items()
        for key in record.keys() - {"format", "observation_space", "action_space"}
    ]
    log.write_text("".join(json.dumps(record) + "\n" for record in originals + edited))
    assert audit.summary(log).damage.count > 10
    audit.report(log, tmp_path / "report.html")
    assert audit.replay(log, [], gym.make("CliffWalking-v1")).newly_allowed >= 2
    for line, record in enumerate(edited, len(originals) + 1):
        if record["event"] in ("intervention", "violation"):
            try:
                assert f"{log} line" in str(audit.explain(log, line=line))
            except sk.AuditError:
                continue


def test_a_log_saved_on_windows_reads_the_same(log, lines):
    expected = audit.summary(log)
    log.write_bytes(b"\xef\xbb\xbf" + b"".join(lines).replace(b"\n", b"\r\n").rstrip())
    assert audit.summary(log) == expected


def test_folders_gzip_and_repeated_names_count_each_record_once(tmp_path, log, lines, shield_for):
    (tmp_path / "audit.jsonl.gz").write_bytes(gzip.compress(log.read_bytes()))  # gzip --keep
    other = tmp_path / "workers" / "1.jsonl"
    with shield_for(other) as shield:
        shield.filter(0, 1)
    other.with_suffix(".jsonl.gz").write_bytes(gzip.compress(other.read_bytes()))
    other.unlink()
    with shield_for(other) as shield:  # a new log beside the archive of the old one
        shield.filter(0, 1)
    (tmp_path / "notes.txt").write_text("not a log")
    result = audit.summary([tmp_path, log, str(log)])
    assert (result.interventions, len(result.by_run), result.damage.count) == (7, 3, 0)


def test_a_gzip_file_that_is_cut_short_gives_what_it_has(tmp_path, lines):
    packed = gzip.compress(b"".join(lines), compresslevel=0)
    (tmp_path / "cut.jsonl.gz").write_bytes(packed[: -len(lines[-1] + lines[-2])])
    result = audit.summary(tmp_path / "cut.jsonl.gz")
    assert result.interventions == 4
    assert [line["line"] for line in result.damage.lines] == [6]


def test_lines_may_span_blocks_but_not_the_limit(log, lines, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK", 7)
    monkeypatch.setattr(reading, "MAX_LINE", 1000)
    lines[1] = b" " * 1000 + lines[1]
    log.write_bytes(b"".join(lines))
    result = audit.summary(log)
    assert (result.interventions, [line["line"] for line in result.damage.lines]) == (4, [2])


def test_progress_rises_to_one(log, lines):
    fractions = []
    audit.summary(log, run="last", progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_what_is_not_a_log_gets_a_message(log, lines, tmp_path):
    with pytest.raises(sk.AuditError, match="does not exist"):
        audit.summary(tmp_path / "nowhere" / "other.jsonl")
    log.write_bytes(b"".join(lines).replace(b'"format":2', b'"format":3'))
    with pytest.raises(sk.AuditError, match="line 1: audit format 3 is unknown"):
        audit.summary(log)
    log.write_text(b"".join(lines).decode(), encoding="utf-16")
    with pytest.raises(sk.AuditError, match="UTF-8"):
        audit.summary(log)
    log.unlink()
    with pytest.raises(sk.AuditError, match="holds no .jsonl"):
        audit.summary(tmp_path)


def test_reading_imports_nothing_that_the_log_names(log, tmp_path, monkeypatch):
    (tmp_path / "named_in_log.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    start, *others = FIXTURE.read_text().splitlines()
    config = {"constraints": [{"type": "allow", "function": "named_in_log:rule"}]}
    names = {"env_id": "named_in_log:Env-v0", "metadata": {"config": config}}
    log.write_text("\n".join([json.dumps(json.loads(start) | names), *others]))
    assert audit.summary(log).interventions == 2
    assert audit.explain(log).line
    assert audit.report(log, tmp_path / "report.html").exists()
    assert "named_in_log" in audit.replay(log, [], gym.make("CliffWalking-v1")).notes[0]


def test_times_with_another_offset_are_read_as_utc(log, records):
    india, moved = timezone(timedelta(hours=5.5)), records(FIXTURE)
    for record in moved:
        record["time"] = datetime.fromisoformat(record["time"]).astimezone(india).isoformat()
    log.write_text("\n".join(map(json.dumps, moved)))
    assert list(audit.Log(log)) == list(audit.Log(FIXTURE))


def test_the_schema_describes_every_field():
    def undescribed(node):
        fields = node.get("properties", {})
        yield from (name for name, field in fields.items() if "description" not in field)
        for child in [*fields.values(), *node.get("$defs", {}).values(), node.get("items")]:
            yield from undescribed(child) if child else ()

    assert list(undescribed(audit.schema())) == []
