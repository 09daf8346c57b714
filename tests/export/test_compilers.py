"""Exports build without a warning, run clean under the sanitizers, and need only libm."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import shieldkit as sk
from benchmarks.export_jobs import JOBS
from shieldkit.export import export
from tests.export.compiled import STRICT, needs, run
from tests.export.test_decisions import cliff
from tests.export.test_models import stopping

HOSTILE = """
#include "shield.h"
#include <math.h>
#include <stdlib.h>

int shield_self_test(void);

static double drawn(void)
{
    const double odd[] = {NAN, INFINITY, -INFINITY, 1e308, -1e308, 4e38, 1e-320, -0.0, 1e18, 0.5};
    const int kind = rand() % 16;
    if (kind < 10) return kind == 0 ? odd[rand() % 10] : rand() % (kind < 4 ? 50 : 2);
    return (rand() % 999) / 500.0 - 1;
}

int main(void)
{
    shield_state state;
    shield_reset(&state);
    for (int step = 0; step < 600; step++) {
        double observation[SHIELD_OBSERVATION_SIZE], action[SHIELD_ACTION_SIZE], cap = drawn();
        for (int i = 0; i < SHIELD_OBSERVATION_SIZE; i++) observation[i] = drawn();
        for (int j = 0; j < SHIELD_ACTION_SIZE; j++) action[j] = drawn();
        if (rand() % 3 == 0) shield_restart(&state);
        if (rand() % 9 == 0) shield_override(&state, observation, action);
        if (rand() % 9 == 0) shield_set_parameter(&state, "cap", &cap, 1);
        if (shield_filter(&state, observation, action, action) == SHIELD_REFUSED) continue;
        for (int j = 0; j < SHIELD_ACTION_SIZE; j++)
            if (!isfinite(action[j])) return 1;
    }
    return shield_self_test();
}
"""
ONE_STEP = """
#include "shield.h"

int main(void)
{
    double zero = 0.0;
    shield_state state;
    shield_reset(&state);
    const int status = shield_filter(&state, &zero, &zero, &zero);
    return status != SHIELD_REFUSED || state.fault != SHIELD_MISCOMPILED;
}
"""
LIBM = "sin cos sincos sqrt fabs rint frexp ldexp ilogb floor ceil copysign fmod"


def everything():
    """A switch, a whole number and an unbounded real, under a curve, a window and ranks."""
    actions = Dict(on=Discrete(2), n=Box(0, 2, (), np.int64), x=Box(-np.inf, np.inf, ()))
    rules = [sk.rule("x * x + n <= cap + observation[0]"), sk.rule("count(on, 4) <= 2")]
    rules.append(sk.soft(sk.rule("x == 0 or x + n >= 1")))
    options = {"parameters": {"cap": 2}, "fallback": "least_unsafe"}
    return sk.Shield(Box(-1, 1, (1,)), actions, rules, **options)


SHIELDS = {
    "table": lambda: cliff(fallback="least_unsafe")[1],
    "linear": lambda: JOBS["battery"].shield(JOBS["battery"].make()),
    "rollout": lambda: sk.Shield(Box(-2, 2, (2,)), Box(-1, 1, (1,)), [stopping(delay=1)]),
    "everything": everything,
}


@pytest.fixture(scope="module", params=SHIELDS)
def folder(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shieldkit.export.recording.DECISIONS", 4)
        export(SHIELDS[request.param](), out := tmp_path_factory.mktemp(request.param))
    (out / "hostile.c").write_text(HOSTILE)
    return out


@needs("gcc")
@needs("clang")
def test_hostile_inputs_under_the_sanitizers(folder):
    """Both compilers must take each shield. Their sanitizers are slow, so they take turns."""
    first = folder.name.startswith(("table", "everything"))
    compiler, other = ("gcc", "clang") if first else ("clang", "gcc")
    run(other, *STRICT, "-fsyntax-only", "shield.c", "shield_test.c", folder=folder)
    checks = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    flags = *STRICT, *checks, "-DSHIELD_NO_MAIN", "-DSHIELD_BUDGET=600"
    run(compiler, *flags, "shield.c", "shield_test.c", "hostile.c", "-lm", "-o", "t", folder=folder)
    # Nothing is allocated, and the search for leaks needs ptrace, which a container may forbid.
    run("env", "ASAN_OPTIONS=detect_leaks=0", folder / "t")


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("folder", ["table", "everything"], indirect=True)
def test_on_a_cortex_m_it_has_no_writable_data_and_needs_only_libm(folder):
    target = "arm-none-eabi-gcc", *STRICT, "-Os", "-mcpu=cortex-m4", "-mthumb"
    run(*target, "-DSHIELD_NO_MAIN", "-c", "shield.c", "shield_test.c", folder=folder)
    symbols = re.findall(r"(?m) (\w) (\S+)$", run("arm-none-eabi-nm", "shield.o", folder=folder))
    assert {kind for kind, _ in symbols} <= set("tTrU")
    # A compiler may itself call these, and its own arithmetic, even in a freestanding program.
    called = {name for kind, name in symbols if kind == "U" and not name.startswith("__aeabi_")}
    assert called <= {*LIBM.split(), "memcpy", "memset", "memmove"}
    assert all(name.startswith("shield_") for kind, name in symbols if kind == "T")


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=needs(command.split()[0]))
        for command in (
            "clang -fno-honor-nans",
            "gcc -ffast-math -fno-finite-math-only",
            "gcc -fsingle-precision-constant",
        )
    ],
)
def test_no_action_is_released_under_a_part_of_fast_math(command, tmp_path):
    export(sk.Shield(Box(0, 1), Discrete(2), [sk.rule("a < 1")], action_names="a"), tmp_path)
    (tmp_path / "main.c").write_text(ONE_STEP)
    build = *command.split(), "-O1", "shield.c", "main.c", "-lm", "-o", "t"
    if "constant" in command:
        with pytest.raises(AssertionError, match="constants_that_are_doubles"):
            run(*build, folder=tmp_path)
    else:
        run(*build, folder=tmp_path)
        run(tmp_path / "t")
