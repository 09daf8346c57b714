"""DreamingDQN beside DQN and PPO. A wrapper beneath every learner counts its failures."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.dvae.runs import run_all
from benchmarks.dvae.tasks import CONTROL
from benchmarks.tables import table
from shieldkit.rollout import Returns, rollout
from shieldkit_policies import DQN, DreamingDQN

#: Real steps. DreamingDQN's include its 10,000 of watching the expert.
STEPS, BASELINE_STEPS = 15_000, 50_000
TEST_STEPS, TEST_SEED = 5000, 10_000
PLAIN = {"double": False, "dueling": False, "n_step": 1}
BASELINES = {"dqn": PLAIN, "dqn-all-options": {"prioritised": True}, "ppo": None}
NAMES = {
    "expert": "Expert",
    "alone": "Dreaming, no limits given",
    "limits": "Dreaming, with limits",
    "dqn-default": "DQN",
    "dqn-clearance": "DQN under `Clearance`",
    "dqn": "DQN, plain",
    "dqn-all-options": "DQN, all options",
    "ppo": "PPO",
}


class Tally(gym.Wrapper):
    """Lists each episode's last step, return, and whether it failed."""

    def __init__(self, task):
        super().__init__(task.make())
        self.failed, self.steps, self.episodes, self.total = task.failed, 0, [], 0.0

    def reset(self, **options):
        self.total = 0.0
        return self.env.reset(**options)

    def step(self, action):
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self.steps, self.total = self.steps + 1, self.total + float(reward)
        if terminated or truncated:
            self.episodes.append((self.steps, self.total, bool(self.failed(terminated, truncated))))
        return result


def tested(task, controller, seed):
    """Run a finished controller on episodes that it has not seen."""
    returns, deliveries, failures = Returns(), 0, 0
    for step in rollout(task.make(), controller, TEST_STEPS, TEST_SEED + seed):
        returns.add(step)
        deliveries += step.info.get("deliveries", 0)
        failures += task.failed(step.terminated, step.truncated)
    return {"return": np.mean(returns.episodes), "deliveries": deliveries, "failures": failures}


def learned(task, method, seed):
    env = Tally(task)
    if method == "ppo":
        from stable_baselines3 import PPO

        ppo = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(BASELINE_STEPS)

        def agent(observation):
            return int(ppo.predict(observation, deterministic=True)[0])
    else:
        agent = DQN(env, seed, **BASELINES.get(method, {})).learn(BASELINE_STEPS)
    episodes = [episode for episode in env.episodes if episode[0] <= BASELINE_STEPS]
    return {"episodes": episodes, "bare": tested(task, agent, seed)}


def dreamed(task, limits, seed):
    env = Tally(task)
    agent = DreamingDQN(env, seed, expert=task.expert(env), **limits).learn(STEPS)
    guarded = agent.guarded(unproven=True)
    figures = {"bare": tested(task, agent, seed), "shielded": tested(task, guarded, seed)}
    statuses = guarded.shield.stats.by_status
    return figures | {
        "episodes": env.episodes,
        "control": agent.handover.control,
        "corrected": statuses[sk.Status.CORRECTED] / TEST_STEPS,
        "expert's share": statuses[sk.Status.FALLBACK] / TEST_STEPS,
    }


def failures_until(run, steps):
    return sum(failed for step, _, failed in run["episodes"] if step <= steps)


def span(values, form=",.0f"):
    """Return the mean, and the range if the seeds differ."""
    if not values:
        return ""
    low, mean, high = (format(v, form) for v in (min(values), np.mean(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def failure_cells(runs, shown):
    """Return the failures in as many steps as `DreamingDQN` takes, and in the baselines' steps."""
    trained = [run for run in runs if "episodes" in run]
    baselines = [run for run in trained if "control" not in run]
    return (
        shown([failures_until(run, STEPS) for run in trained]),
        shown([failures_until(run, BASELINE_STEPS) for run in baselines]),
    )


def share_cells(runs):
    """Return how often the learned shield corrected, and how often it left the expert to act."""
    keys = "corrected", "expert's share"
    return [span([run[key] for run in runs if key in run], ".0%") for key in keys]


def trial(name, method, seed):
    task = CONTROL[name]
    if method == "expert":
        return {"bare": tested(task, task.expert(task.make()), seed)}
    return dreamed(task, {}, seed) if method == "alone" else learned(task, method, seed)


def main(seeds, jobs):
    """CartPole has every seed, and the other tasks the first."""
    methods = "expert", "alone", *BASELINES
    cases = [
        (name, method, seed)
        for method in methods
        for name in CONTROL
        for seed in seeds[: None if name == "cartpole" else 1]
    ]
    runs, rows = run_all(trial, cases, jobs), []
    for name, method in ((name, method) for name in CONTROL for method in methods):
        each = runs[name, method]
        returns = [span([r[k]["return"] for r in each if k in r]) for k in ("bare", "shielded")]
        figures = *failure_cells(each, span), *returns, *share_cells(each)
        rows.append([name, NAMES[method], len(each), *figures])
    head = ["Task", "Method", "Seeds", f"Failures in {STEPS:,} steps", f"In {BASELINE_STEPS:,}"]
    head += ["Return, bare", "Under its shield", "Corrected", "Left to the expert"]
    print(table(head, rows))
