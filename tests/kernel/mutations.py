"""Break each line that guards a release, one at a time, and list the breaks that no test notices.

    .venv/bin/python -m tests.kernel.mutations [MODULE[:LINE] ...]

A break drops a statement, skips a branch, loosens a comparison, or shares what was copied. It is
made in a forked process, which runs the tests that reach its line, the quickest first.
"""

import ast
import copy
import inspect
import os
import signal
import sys
import textwrap
import threading
from collections import defaultdict

import pytest
from hypothesis import Phase, settings

from shieldkit.correction import corrector, fallback, masks
from shieldkit.kernel import (
    certificates,
    decide,
    faults,
    forms,
    gate,
    graphs,
    halfspaces,
    history,
    inputs,
    isolation,
    monitors,
    standing,
    verify,
)
from shieldkit.running import recall, restarts, state_files, updates
from shieldkit.spaces.parameters import Pin

GUARDS = [
    *(verify, decide, isolation, gate, standing, monitors, forms, halfspaces, graphs, inputs),
    *(certificates, masks, fallback, corrector, faults.not_a_number, faults.rows_not_numbers),
    *(history, recall, updates, restarts, state_files, Pin.__enter__, Pin.__exit__),
]
TESTS = [
    *(f"tests/core/test_{name}.py" for name in ("faults", "state", "shield", "rules")),
    "tests/kernel/test_boundaries.py",
    "tests/kernel",
    "tests/running",
    "tests/audit/test_recorder.py",
    "tests/audit/test_summarizing.py",
    "tests/ranks",
    "tests/rules",
    *(f"tests/tracing/test_{name}.py" for name in ("graphs", "dtypes")),
    "tests/plugins/lookahead/test_composing.py",
    "tests/plugins/lookahead/test_avoid.py",
    *(f"tests/core/test_{name}.py" for name in ("batches", "tensors")),
]
SECONDS = 300  # for one break, which may loop for ever


def functions(thing):
    if inspect.isfunction(thing):
        yield thing
    else:
        module = getattr(thing, "__module__", thing.__name__)
        for member in vars(thing).values():
            own = getattr(member, "__module__", None) == module
            if own and (inspect.isfunction(member) or inspect.isclass(member)):
                yield from functions(member)


def broken(node):
    """Yield what to put in a node's place."""
    match node:
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Raise() | ast.Delete():
            yield ast.Pass()
        case ast.Assign([ast.Attribute() | ast.Subscript() | ast.Tuple([ast.Attribute(), *_])]):
            yield ast.Pass()
        case ast.If(_, body, other):
            yield ast.If(ast.Constant(False), body, other)
        case ast.With(_, body):
            yield ast.If(ast.Constant(True), body, [])
        case ast.Compare(left, [ast.LtE()], [ast.Constant(0.0)]):
            yield ast.Compare(left, [ast.LtE()], [ast.Constant(1e-9)])
            yield ast.parse(f"(({ast.unparse(left)}) > 0) ^ True", mode="eval").body  # NaN passes
        case ast.Call(ast.Attribute(ast.Name("trees"), "copy"), [copied]):
            yield copied
        case ast.Call(ast.Attribute(copied, "copy"), []):
            yield copied


def mutants(function):
    """Yield the lines, a description and the code of each broken form of a function."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    for place, node in enumerate(ast.walk(tree)):
        for replacement in broken(node):
            changed = copy.deepcopy(tree)
            target = list(ast.walk(changed))[place]
            target.__class__, target.__dict__ = type(replacement), vars(copy.deepcopy(replacement))
            source = "class _:\n" + textwrap.indent(ast.unparse(changed), " ")  # for `super()`
            code = compile(source, function.__code__.co_filename, "exec")
            for _ in range(2):
                code = [c for c in code.co_consts if inspect.iscode(c)][-1]
            if code.co_freevars != function.__code__.co_freevars:
                continue  # it has lost its `super()`, and cannot take the function's place
            before, after = (ast.unparse(n).splitlines()[0] for n in (node, replacement))
            span = range(first + node.lineno - 1, first + node.end_lineno)
            yield span, f"{before}  ->  {after}", code


class Reach:
    """A pytest plugin that notes the tests that run each line of some files, and their times."""

    def __init__(self, files):
        self.files, self.tests, self.seconds = files, defaultdict(set), defaultdict(float)

    def pytest_runtest_logstart(self, nodeid):
        def trace(frame, *_):
            if frame.f_code.co_filename in self.files:
                self.tests[frame.f_code.co_filename, frame.f_lineno].add(nodeid)
                return trace
            return None

        sys.settrace(trace)
        threading.settrace(trace)

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid] += report.duration

    def pytest_sessionfinish(self):
        sys.settrace(None)
        threading.settrace(None)


class Only:
    """A pytest plugin that runs these tests and no others, in this order."""

    def __init__(self, tests):
        self.tests = tests

    def pytest_collection_modifyitems(self, items):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[test] for test in self.tests]


def is_noticed(function, code, tests):
    if not tests:
        return False
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.alarm(SECONDS)
    function.__code__ = code
    files = sorted({test.partition("::")[0] for test in tests})
    os._exit(pytest.main(["-xq", "--tb=no", "-p", "no:cacheprovider", *files], [Only(tests)]))


def main():
    settings.register_profile("mutations", phases=[Phase.generate])
    settings.load_profile("mutations")
    chosen = [f for guard in GUARDS for f in functions(guard) if f.__code__.co_filename[0] != "<"]
    reach = Reach({function.__code__.co_filename for function in chosen})
    if pytest.main(["-xq", *TESTS], [reach]):  # which also loads and compiles everything, once
        raise SystemExit("the tests fail as they are")
    if is_noticed(main, main.__code__, sorted(reach.seconds, key=reach.seconds.get)):
        raise SystemExit("the tests fail or take too long in a fork, even with nothing broken")
    results = []
    for function in chosen:
        for lines, change, code in mutants(function):
            place = f"{function.__module__}:{lines[0]}"
            if len(sys.argv) == 1 or {place, function.__module__} & set(sys.argv):
                tests = {test for line in lines for test in reach.tests[code.co_filename, line]}
                results.append(is_noticed(function, code, sorted(tests, key=reach.seconds.get)))
                if not results[-1]:
                    print(f"{place}: {change}", flush=True)
    print(f"The tests notice {sum(results)} of {len(results)} breaks")


if __name__ == "__main__":
    main()
