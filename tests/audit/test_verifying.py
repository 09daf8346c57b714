import gzip
import hashlib
import json
import pickle
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit
from shieldkit.cli.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
EDITS = "flip", "insert", "drop", "digit", "cut", "join", "remove", "copy", "move", "truncate"
SECRET = "correct horse battery staple"


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_text(SECRET + "\n")
    return tmp_path / "key"


@pytest.fixture
def lines(log, shield_for):
    """A start, twenty interventions and an end, so that a record's number is its index."""
    with shield_for(log) as shield:
        for at in range(20):
            shield.filter(at, 1)
    return log.read_bytes().splitlines(keepends=True)


def breaks(log, lines, **options):
    log.write_bytes(b"".join(lines))
    result = audit.verify(log, **options)
    assert (result.status == "broken") == bool(result.breaks)
    return [(found.kind, found.seq, found.count, found.line) for found in result.breaks]


def rehashed(lines):
    """What someone who has read the format's page can do to a log of one run."""
    before, forged = b"", []
    for number, line in enumerate(lines):
        record = json.loads(line) | {"seq": number}
        del record["hash"]
        text = json.dumps(record, separators=(",", ":")).encode()[:-1]
        before = hashlib.sha256(before + text).hexdigest().encode()
        forged.append(b'%b,"hash":"%b"}\n' % (text, before))
    return forged


def test_each_kind_of_edit_is_named_with_its_record(log, lines):
    def changed(at, old, new):
        assert old in lines[at]
        return breaks(log, [*lines[:at], lines[at].replace(old, new), *lines[at + 1 :]])

    run, digest = (json.loads(lines[5])[name].encode() for name in ("run", "hash"))
    assert breaks(log, lines) == []
    for old, new in [
        (b'"proposed":1', b'"proposed":2'),
        (b'"seq":5', b'"seq":99'),
        (run, b"0" * 12),
        (digest, b"0" * 64),
        (b',"hash":"%b"' % digest, b""),
        (b'"costs"', b'"costs'),
        (b"}\n", b"} \n"),
    ]:
        assert changed(5, old, new) == [("changed", 5, 1, 6)], new
    assert changed(0, b'"format":2', b'"format":7') == [("changed", 0, 1, 1)]
    assert changed(21, b"[20]", b"[90]") == [("changed", 21, 1, 22)]
    assert breaks(log, lines[:5] + lines[8:]) == [("removed", 5, 3, 6)]
    assert breaks(log, lines[2:]) == [("removed", 0, 2, 1)]
    assert breaks(log, [*lines[:4], lines[10], *lines[4:]]) == [("added", 10, 1, 5)]
    assert breaks(log, [*lines[:6], *lines[5:]]) == [("added", 5, 1, 7)]
    invented = lines[5].replace(b'"proposed":1', b'"proposed":2').replace(digest, b"0" * 64)
    assert breaks(log, [*lines[:5], invented, *lines[5:]]) == [("added", 5, 1, 6)]
    assert breaks(log, [*lines[:4], b"hello\n", *lines[4:]]) == [("added", None, 1, 5)]
    assert breaks(log, [*lines[:4], lines[10], *lines[4:10], *lines[11:]]) == [("moved", 10, 1, 5)]
    assert breaks(log, [*lines[:4], *lines[5:11], lines[4], *lines[11:]]) == [("moved", 4, 1, 11)]


def edit(files, chance):
    """Make one random edit to lists of lines. Return the first line that it touched."""
    number = chance.randrange(len(files))
    lines, others = files[number], chance.choice(files)
    at = chance.randrange(len(lines))
    line = lines[at]
    within = chance.randrange(len(line) - 1)
    byte = bytes([chance.choice([b for b in range(256) if b not in (line[within], 10, 13)])])
    kind = chance.choice(EDITS)
    if kind == "digit":
        within = chance.choice([i for i, b in enumerate(line) if chr(b).isdigit()])
        byte = b"%d" % ((line[within] - 48 + chance.randrange(1, 10)) % 10)
    if kind in ("flip", "digit", "insert", "drop"):
        lines[at] = line[:within] + byte * (kind != "drop") + line[within + (kind != "insert") :]
    elif kind == "cut":
        lines[at] = line[: within + 1][:-2] + b"\n"
    elif kind == "join":
        lines[at] = line[:-1] if at + 1 < len(lines) else line[:-2]
    elif kind == "remove":
        del lines[at : at + chance.choice([1, 1, 2, 5, 1000])]
    elif kind == "truncate":
        lines[at:] = [line[:within]]
    elif kind == "copy":
        others.insert(chance.randrange(len(others) + 1), line)
    else:  # past another record of its run: the order between two runs is not vouched for
        run = line[line.index(b'"run"') :][:20]
        if passed := [i for i, other in enumerate(lines) if run in other and i != at]:
            lines.insert(chance.choice(passed), lines.pop(at))
        else:
            del lines[at]
    return kind, number, at + 1


def test_no_log_is_intact_after_any_of_a_thousand_random_edits(log, shield_for, key):
    options = sk.Audit(log, max_bytes=6000, key_file=key), sk.Audit(log, max_bytes=6000)
    with shield_for(options[0]) as one, shield_for(options[1], fallback=0) as two:
        for at in range(10):
            one.filter(at, 1)
            two.filter_batch(np.array([at, np.nan]), [1, 1])
            one.report_violation({"hash": "the user's own"})
    paths = audit.Log(log).files
    originals = [path.read_bytes().splitlines(keepends=True) for path in paths]
    assert len(paths) > 2 and audit.verify(log)
    chance, broken = random.Random(0), 0
    for _ in range(1000):
        files = [list(lines) for lines in originals]
        kind, number, line = edit(files, chance)
        for path, lines in zip(paths, files, strict=True):
            with path.open("r+b") as file:  # emptying it first would wait for the disk
                file.truncate(file.write(b"".join(lines)))
        result = audit.verify(log)
        assert not result, (kind, number, line)
        broken += result.status == "broken"
        if result.status != "broken":  # only the loss of a run's last records may pass for a kill
            assert number == len(paths) - 1, (kind, number, line)
        elif kind in ("flip", "digit", "insert", "drop"):
            first = result.breaks[0]
            assert (first.file, first.line) == (str(paths[number]), line), (kind, first)
    assert broken > 900


def test_a_run_that_has_not_ended_is_unfinished_and_a_head_shows_what_was_cut(log, shield_for):
    shield = shield_for(log)
    shield.filter(0, 1)
    early = shield.audit_head
    shield.filter(1, 1)
    assert (audit.verify(log).status, audit.verify(log).heads) == (
        "unfinished",
        [shield.audit_head],
    )
    shield.close()
    lines = log.read_bytes().splitlines(keepends=True)
    assert audit.verify(log, expect=[early, shield.audit_head]).status == "intact"
    assert breaks(log, lines[:2], expect=early) == []
    assert [found[:3] for found in breaks(log, lines[:2], expect=shield.audit_head)] == [
        ("removed", 2, 2)
    ]
    assert [found[:3] for found in breaks(log, [], expect=early)] == [("removed", 0, 2)]
    assert shield_for(None).audit_head is None
    with pytest.raises(sk.InvalidInput, match="RUN:NUMBER:HASH"):
        audit.verify(log, expect="abc")


def test_only_a_key_or_a_head_shows_a_log_that_was_hashed_anew(log, shield_for, key, records):
    with shield_for(sk.Audit(log, key_file=key)) as shield:
        shield.filter_batch(range(5), [1] * 5)
    assert len(records(log)) == 7 and audit.verify(log, key_file=key).notes == []
    lines = log.read_bytes().splitlines(keepends=True)
    assert rehashed(lines) == lines
    forged = rehashed([*lines[:3], lines[3].replace(b'"proposed":1', b'"proposed":0'), *lines[4:]])
    assert breaks(log, forged) == []
    assert "give the key" in audit.verify(log).notes[0]
    assert breaks(log, forged, key_file=key) == [("unsigned", 3, 4, 4)]
    assert breaks(log, forged, expect=shield.audit_head) == [("changed", 6, 1, 7)]
    stripped = [line[: line.index(b',"signature"')] + b',"hash":""}' for line in lines]
    assert breaks(log, rehashed(stripped), key_file=key) == [("unsigned", 0, 7, 1)]


def test_the_key_is_in_no_log_pickle_or_message(log, tmp_path, key, monkeypatch):
    monkeypatch.setenv("AUDIT_KEY", SECRET)
    config = tmp_path / "shield.toml"
    config.write_text('constraints = []\n[audit]\npath = "audit.jsonl"\nkey_file = "key"\n')
    env = gym.make("CliffWalking-v1")
    for options in ({}, {"audit": sk.Audit(log, key_env="AUDIT_KEY")}):
        with sk.Shield.from_config(config, env, **options) as shield:
            pickled = pickle.dumps(shield)
            with pickle.loads(pickled) as twin:
                twin.filter(0, 0)
        assert SECRET.encode() not in pickled + log.read_bytes()
    result = audit.verify(log, key_env="AUDIT_KEY")
    assert (result.status, len(result.runs)) == ("intact", 4)
    key.write_text("short")
    slips = [{"key_file": SECRET}, {"key_env": SECRET}, {"key_file": SECRET.encode()}]
    for slip in [*slips, {"key_file": key}, {"key_file": key, "key_env": "AUDIT_KEY"}]:
        with pytest.raises(sk.ConfigError, match="key") as caught:
            sk.wrap(env, [], audit=sk.Audit(log, **slip))
        assert SECRET not in f"{caught.value} {sk.Audit(log, **slip)}"


def test_a_whole_run_cannot_be_cut_from_before_another(log, lines, shield_for):
    shield_for(log).close()
    both = log.read_bytes().splitlines(keepends=True)
    assert breaks(log, both) == []
    assert breaks(log, both[22:]) == [("removed", 0, 22, 1)]
    assert breaks(log, both[:10] + both[22:]) == [("removed", 10, 12, 11)]


@pytest.mark.parametrize("logs", [1, 2])
def test_parts_may_be_scattered_over_folders(tmp_path, shield_for, logs):
    lives = [tmp_path / f"site-{number}" / "audit.jsonl" for number in range(logs)]
    shields = [shield_for(sk.Audit(live, max_bytes=3000)) for live in lives]
    for at in range(60):
        shields[at % logs].filter(at, 1)
    for shield, live in zip(shields, lives, strict=True):
        shield.close()
        for number, part in enumerate(sorted(live.parent.glob("*.part-*"))):
            (folder := live.parent / "zam"[number % 3]).mkdir(exist_ok=True)
            part.rename(folder / part.name)
    assert audit.verify(tmp_path).status == "intact"
    summary = audit.summary(tmp_path)
    assert (summary.decisions, summary.damage.count) == (60, 0)
    next(tmp_path.rglob("*part-000003*")).unlink()
    assert {found.kind for found in audit.verify(tmp_path).breaks} == {"removed"}


def test_old_files_may_be_put_away_only_if_the_verifier_says_so(log, shield_for):
    with shield_for(sk.Audit(log, max_bytes=3000)) as shield:
        for at in range(30):
            shield.filter(at, 1)
    first, _, third, *_ = audit.Log(log).files
    kept = audit.verify(first).heads
    first.with_suffix(".jsonl.gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    assert audit.verify(log)
    first.with_suffix(".jsonl.gz").unlink()
    assert audit.verify(log).breaks[0].kind == "removed"
    assert audit.verify(log, partial=True, expect=kept)
    assert "verify --partial" in audit.summary(log).notes[0]
    third.unlink()
    assert "cannot be trusted" in audit.summary(log).notes[0]
    assert audit.verify(log, partial=True).breaks[0].kind == "removed"


@pytest.mark.parametrize("cut", [b'"violation"', b'"status":"fallback"'])
def test_every_tool_says_when_records_were_cut_out(log, tmp_path, shield_for, cut, capsys):
    with shield_for(sk.Audit(log, every_step=True), fallback=0) as shield:
        for observation in (1, float("nan"), 2):
            shield.filter(observation, 0)
            shield.report_violation({})
    config = tmp_path / "same.toml"
    config.write_text("constraints = []\nfallback = 0\n")
    check = ["audit", "replay", str(log), "--config", str(config), "--check"]
    assert (main(check), audit.summary(log).chain) == (0, "intact")
    log.write_bytes(b"".join(x for x in log.read_bytes().splitlines(True) if cut not in x))
    assert (main(check), audit.summary(log).chain) == (1, "broken")
    main(["audit", "summary", str(log)])
    assert capsys.readouterr().out.count("The hash chain is broken") == 2
    assert "The hash chain is broken" in audit.report(log, tmp_path / "r.html").read_text("utf-8")


def test_the_command_exits_by_status_and_keeps_heads(log, lines, tmp_path, capsys):
    def verify(*arguments):
        return main(["audit", "verify", *map(str, arguments)])

    heads = tmp_path / "heads.txt"
    assert verify(log, "--save-heads", heads) == 0
    assert verify(log, "--expect", heads, "--expect", heads.read_text().strip()) == 0
    assert verify(log, "--save-heads", log) == 1 and log.read_bytes() == b"".join(lines)
    assert verify(FIXTURES / "audit-format-1.jsonl") == 2
    log.write_bytes(b"".join(lines[:-1]))
    assert verify(log) == 2
    kept = heads.read_text()
    assert verify(log, "--expect", heads, "--save-heads", heads) == 1
    assert heads.read_text() == kept
    assert "record 21 of run" in capsys.readouterr().out
    assert verify(log, "--json") == 2
    assert json.loads(capsys.readouterr().out)["status"] == "unfinished"


def test_a_run_of_format_1_beside_a_chain_is_unchained_and_not_broken(log, shield_for):
    log.write_bytes((FIXTURES / "audit-format-1.jsonl").read_bytes() + b'{"event":"interv')
    shield_for(log).close()
    result = audit.verify(log)
    assert (result.status, len(result.unchained), len(result.runs)) == ("unchained", 1, 1)
    assert audit.verify(log, run="last").status == "intact"


def test_a_flood_of_breaks_in_one_run_hides_none_in_another(log, lines, shield_for, monkeypatch):
    monkeypatch.setattr("shieldkit.audit.read.chains.MAX_FINDINGS", 3)
    with shield_for(log) as shield:
        shield.filter_batch(range(4), [1] * 4)
    later = log.read_bytes().splitlines(keepends=True)[22:]
    assert breaks(log, [*lines[:5], *lines[6:], *later], run="last") == []
    assert breaks(log, [*lines[::2], *later[:2], *later[3:]], run="last") != []


def test_a_record_that_nests_too_deeply_is_damage(log, lines, tmp_path):
    lines[3] = lines[3].replace(b'"observation":2', b'"observation":' + b"[" * 300 + b"]" * 300)
    assert breaks(log, lines) == [("changed", 3, 1, 4)]
    assert "nest too deeply" in audit.report(log, tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("at", [0, 2, 5])
@pytest.mark.parametrize("run", [None, "last"])
def test_a_record_without_a_hash_breaks_the_run_that_it_claims(log, shield_for, key, at, run):
    with shield_for(sk.Audit(log, key_file=key)) as shield:
        for observation in range(3):
            shield.filter(observation, 1)
    lines = log.read_bytes().splitlines(keepends=True)
    lines.insert(at, lines[1].partition(b',"seq":')[0] + b"}\n")
    log.write_bytes(b"".join(lines))
    (found,) = audit.verify(log, key_file=key, run=run).breaks
    assert (found.kind, found.line) == ("added", at + 1)
    assert audit.summary(log, run=run).chain == "broken"


def test_a_key_finds_a_run_whose_hashes_were_taken_out(log, shield_for, monkeypatch):
    monkeypatch.setenv("AUDIT_KEY", "0123456789abcdef")
    with shield_for(sk.Audit(log, key_env="AUDIT_KEY")) as shield:
        shield.filter(0, 1)
    start, _, end = map(json.loads, log.read_text().splitlines())
    for record in (start, end):
        del record["seq"], record["signature"], record["hash"]
    log.write_text(f"{json.dumps(start | {'format': 1})}\n{json.dumps(end)}\n")
    assert audit.verify(log).status == "unchained"
    result = audit.verify(log, key_env="AUDIT_KEY")
    assert (result.status, result.breaks[0].kind, result.breaks[0].line) == (
        "broken",
        "unsigned",
        1,
    )
