"""A minimum-off-time rule: a whole decision for each window, beside monitors that only watch.

The peers, sentil and reelay, run where they are installed. They are given the executed actions,
and must agree that the rule held; given the proposals, they must find it broken.
"""

from importlib.util import find_spec

import numpy as np
from gymnasium import spaces

import shieldkit as sk
from benchmarks.timing import side_by_side, target

STEPS, ROUNDS = 2_000, 25
WINDOWS = (10, 1_000, 1_000_000)
OBSERVATION = np.array([20.0], np.float32)


def shield_for(window):
    rules = [sk.rule(f"held(not on, {window})", when="rose(on)")]
    return sk.Shield(spaces.Box(0, 40, (1,)), spaces.Discrete(2), rules, action_names=["on"])


def sentil_monitor(window):
    import sentil

    rose = "(on > 0.5) and (historically[1, 1](on < 0.5))"
    monitor = sentil.OnlineMonitor(f"({rose}) implies (historically[1, {window}](on < 0.5))")

    def verdicts(actions):
        monitor.reset()
        return [monitor.update(step, {"on": on}).satisfied for step, on in enumerate(actions)]

    return verdicts


def reelay_monitor(window):
    import reelay

    pattern = f"({{on}} and pre(not {{on}})) -> historically[1:{window}](not {{on}})"
    monitor = reelay.discrete_timed_monitor(pattern, condense=False)

    def verdicts(actions):
        return [monitor.update({"on": on == 1})["value"] for on in actions]

    return verdicts


def main():
    proposals = np.random.default_rng(0).integers(2, size=STEPS).tolist()
    shields = {window: shield_for(window) for window in WINDOWS}

    def decide(shield):
        return [shield.filter(OBSERVATION, proposal).action for proposal in proposals]

    jobs = {key: lambda shield=shield: decide(shield) for key, shield in shields.items()}
    peers = {"sentil": sentil_monitor, "reelay": reelay_monitor}
    peers = {name: monitor for name, monitor in peers.items() if find_spec(name)}
    for window in WINDOWS:
        executed = decide(shield_for(window))
        for name, monitor in peers.items():
            verdicts = monitor(window)
            assert all(verdicts(executed)) and not all(verdicts(proposals)), (name, window)
            jobs[name, window] = lambda verdicts=verdicts: verdicts(proposals)

    micros = {key: taken / STEPS * 1e6 for key, taken in side_by_side(jobs, ROUNDS).items()}
    for window, shield in shields.items():
        job = f"A decision under a minimum-off-time rule, window {window:,}"
        beside = f"{shield.stats.intervention_rate:.0%} corrected"
        beside += "".join(f"; {name} watches in {micros[name, window]:.2g} µs" for name in peers)
        target(job, micros[window], "µs", at_most=25, beside=beside)


if __name__ == "__main__":
    main()
