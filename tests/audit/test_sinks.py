import io
import json
import logging
import logging.handlers
import pickle
from pathlib import Path

import pytest
import structlog
from structlog.processors import JSONRenderer

import shieldkit as sk
from shieldkit import audit


@pytest.fixture
def logger(log, request):
    """A standard logger that writes to `log`, and whose level would drop every record."""
    logger = logging.getLogger(request.node.name)
    handler = logging.FileHandler(log)
    logger.addHandler(handler)
    logger.setLevel(logging.CRITICAL)
    logger.propagate = False
    yield logger
    logger.removeHandler(handler)
    handler.close()
    structlog.reset_defaults()


def test_the_hosts_logging_is_untouched_and_nothing_is_printed(log, logger, shield_for, capfd):
    def setup():
        root = logging.getLogger()
        loggers = set(root.manager.loggerDict), root.level, list(root.handlers), logger.level
        return structlog.is_configured(), structlog.get_config(), loggers

    before = setup()
    for to in (log, logger):
        with shield_for(to) as shield:
            shield.filter(0, 1)
    assert setup() == before
    assert capfd.readouterr() == ("", "")


def test_the_hosts_structlog_setup_does_not_reach_a_file(log, logger, shield_for, records):
    structlog.configure([lambda *_: 1 / 0], structlog.make_filtering_bound_logger(50))
    shield_for(log).filter(0, 1)
    assert len(records(log, "intervention")) == 1


def through_stdlib(logger):
    processors = [structlog.stdlib.filter_by_level, JSONRenderer()]
    structlog.configure(processors, structlog.stdlib.BoundLogger, dict, lambda: logger)
    return structlog.get_logger()


def to_its_own_file(logger):
    file = structlog.WriteLogger(logger.handlers[0].stream)
    strict = structlog.make_filtering_bound_logger(logging.CRITICAL)
    return structlog.wrap_logger(file, [JSONRenderer()], strict, robot="r2")


@pytest.mark.parametrize(
    "wrapped", [lambda logger: logger, logging.LoggerAdapter, through_stdlib, to_its_own_file]
)
def test_no_level_drops_a_record_and_the_shield_pickles(log, logger, shield_for, records, wrapped):
    with shield_for(wrapped(logger), name="100%s", fallback=0) as shield:
        shield.filter(float("nan"), 1)
        with pickle.loads(pickle.dumps(shield)) as twin:
            twin.filter_batch([1, 2], [1, 1])
    blocked = records(log, "intervention")
    assert [record["observation"] for record in blocked] == ["NaN", 1, 2]
    assert all(("robot" in record) == (wrapped is to_its_own_file) for record in blocked)
    assert audit.summary(log).by_constraint["100%s"]["interventions"] == 2
    assert audit.verify(log)
    log.write_text(log.read_text().replace("fallback", "corrected"))
    assert audit.verify(log).status == "broken"


@pytest.mark.parametrize("wrapped", [lambda logger: logger, through_stdlib])
def test_a_logger_that_reaches_nobody_is_an_error(logger, shield_for, wrapped):
    shield = shield_for(wrapped(logger))
    logger.handlers[1:] = [logging.NullHandler()]  # in place of any that pytest added
    logger.handlers[0].setLevel(logging.ERROR)
    with pytest.raises(sk.AuditError, match="no handler .* takes warnings"):
        shield.filter(0, 1)
    logger.handlers[0].setLevel(logging.WARNING)
    logger.disabled = True
    with pytest.raises(sk.AuditError, match="is disabled"):
        shield.filter(0, 1)
    assert shield.stats.decisions == 0


def test_a_processor_that_drops_a_record_is_an_error(shield_for):
    def drop(*_):
        raise structlog.DropEvent

    with pytest.raises(sk.AuditError, match="dropped"):
        shield_for(structlog.wrap_logger(structlog.ReturnLogger(), [drop]))


def test_structlogs_own_test_capture_gets_plain_values(shield_for):
    with structlog.testing.capture_logs() as captured:
        shield_for(structlog.get_logger()).filter_batch([4], [1])
    assert [record["event"] for record in captured] == ["start", "intervention"]
    assert json.loads(json.dumps(captured))[1]["observation"] == 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always full device")
@pytest.mark.parametrize("wrapped", [lambda logger: logger, through_stdlib])
def test_a_handler_on_a_full_disk_stops_each_release(log, logger, shield_for, wrapped, capfd):
    handler = logger.handlers[0]
    with shield_for(wrapped(logger), fallback=0) as shield, Path("/dev/full").open("wb", 0) as full:
        stream = handler.setStream(io.TextIOWrapper(full, write_through=True))
        logger.addHandler(second := logging.FileHandler(log.with_name("second.jsonl")))
        logger.handlers.reverse()  # so that it gets what the other fails to write
        for _ in range(50):
            with pytest.raises(sk.AuditError, match="FileHandler failed: No space left"):
                shield.filter(0, 1)
        handler.setStream(stream)
        shield.filter(1, 1)
    logger.removeHandler(second)
    second.close()
    assert (shield.stats.decisions, audit.summary(log).interventions) == (1, 1)
    assert audit.verify(log)
    assert "handleError" not in vars(handler) and capfd.readouterr().err == ""


@pytest.mark.parametrize("where", ["logger", "handlers"])
def test_a_filter_that_drops_a_record_is_an_error(logger, shield_for, where):
    shield = shield_for(logger)
    logger.handlers[1:] = []
    filtered = logger if where == "logger" else logger.handlers[0]
    filtered.addFilter(lambda record: "intervention" not in record.msg)
    with pytest.raises(sk.AuditError, match="dropped"):
        shield.filter(0, 1)


def test_the_chain_runs_through_a_rotating_handlers_files(log, logger, shield_for):
    logger.handlers[0].close()
    logger.handlers[:] = [logging.handlers.RotatingFileHandler(log, "a", 2000, 99)]
    with shield_for(logger) as shield:
        shield.filter_batch(range(60), [1] * 60)
    logger.handlers.pop().close()
    assert len(audit.Log(log).files) > 11 and audit.verify(log)


def test_the_seal_covers_what_processors_add_and_redact(log, logger, shield_for, monkeypatch):
    def redact(logger, method, record):
        return record | {"observation": "private", "operator": "Zoë", "tiny": 1e-7}

    monkeypatch.setenv("AUDIT_KEY", "sixteen bytes or more")
    stamp, strip = structlog.processors.TimeStamper(), lambda logger, method, text: text.strip()
    to = structlog.wrap_logger(logger, [redact, stamp, JSONRenderer(), strip])
    with shield_for(sk.Audit(to, key_env="AUDIT_KEY")) as shield:
        shield.filter(0, 1)
    assert audit.verify(log, key_env="AUDIT_KEY")
    log.write_text(log.read_text().replace("private", "public"))
    assert audit.verify(log).breaks[0].kind == "changed"


def test_keys_that_logging_keeps_for_itself_get_a_prefix(logger, shield_for):
    logger.addHandler(kept := logging.handlers.BufferingHandler(99))
    shield = shield_for(structlog.wrap_logger(logger, [structlog.stdlib.render_to_log_kwargs]))
    shield.filter(0, 1)
    shield.report_violation({"message": "a dent", "name": "door"})
    start, blocked, violation = kept.buffer
    assert (start.msg, start.audit_process, blocked.proposed) == ("start", start.process, 1)
    assert (violation.audit_message, violation.audit_name) == ("a dent", "door")
