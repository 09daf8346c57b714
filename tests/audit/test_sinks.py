import json
import logging
import pickle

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
