"""Exporting a shield, building it, and calling it as a C program would."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import shieldkit as sk
from examples.exported import CompiledShield, doubles
from shieldkit.export import export
from shieldkit.spaces.layout import Layout

STRICT = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"
NO_SAFE_ACTION, NOT_A_NUMBER, WRONG_MODEL, INVALID_INPUT, NOT_RESET = range(1, 6)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"there is no {program} here")


def run(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Report(NamedTuple):
    fault: int
    wrong_model: int
    out_of_bounds: int
    blocked: list
    costs: list
    broken: list


class Compiled(CompiledShield):
    """Each one is built with every warning as an error, and has passed its own self-test."""

    def __init__(self, shield, optimise="-O0"):
        self.python, count = shield, len(shield.constraints)
        with tempfile.TemporaryDirectory() as folder:
            export(shield, folder)
            flags = *STRICT, optimise, "-DSHIELD_NO_MAIN", Path(folder, "shield_test.c")
            super().__init__(folder, Layout(shield.action_space).size, flags)
        assert self.c.shield_self_test() == 0
        kinds = [ctypes.c_int] * 3 + [ctypes.c_ubyte * count] + [ctypes.c_double * count] * 2
        fields = {"_fields_": list(zip(Report._fields, kinds, strict=True))}
        self._report = type("Fields", (ctypes.Structure,), fields).from_buffer(self.state)

    @property
    def report(self):
        fields = (getattr(self._report, name) for name in Report._fields)
        return Report(*(each if isinstance(each, int) else list(each) for each in fields))

    def override(self, observation, action):
        return bool(self.c.shield_override(self.state, doubles(observation), doubles(action)))

    def both(self, observation, proposal):
        """Decide in C and in Python. Return each one's status and flat action."""
        sides = self.python.observation_space, self.python.action_space
        flat = [
            Layout(s).flatten_one(v) for s, v in zip(sides, (observation, proposal), strict=True)
        ]
        try:
            decision = self.python.filter(observation, proposal)
        except sk.ShieldError:
            return self.filter(*flat), (sk.Status.REFUSED, None)
        return self.filter(*flat), (decision.status, Layout(sides[1]).flatten_one(decision.action))

    def agree(self, observation, proposal, tolerance=1e-6):
        """Assert that both decide alike, and return the C's status and action."""
        (status, action), (expected, wanted) = self.both(observation, proposal)
        assert status == expected, (observation, proposal)
        if action is not None:
            np.testing.assert_allclose(action, wanted, tolerance, tolerance)
        return status, action
