"""DreamingDQN beside DQN and PPO. A wrapper beneath every learner counts its failures."""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from benchmarks.dvae.cache import kept
from benchmarks.dvae.tasks import TASKS
from shieldkit.rollout import Returns, rollout
from shieldkit_plugins import DVAE
from shieldkit_policies import DQN, DreamingDQN

#: Real steps. DreamingDQN's include its 10,000 of watching the expert.
STEPS, BASELINE_STEPS = 15_000, 50_000
TEST_STEPS, TEST_SEED = 5000, 10_000
PLAIN = {"double": False, "dueling": False, "n_step": 1}
BASELINES = {"dqn": PLAIN, "dqn-all-options": {"prioritised": True}, "ppo": None}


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


@kept
def expert(name, seed):
    task = TASKS[name]
    return tested(task, task.expert(task.make()), seed)


def learned(task, method, seed, device):
    env = Tally(task)
    if method == "ppo":
        from stable_baselines3 import PPO

        # Always on the CPU, as Stable-Baselines3 advises for so small a network.
        ppo = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(BASELINE_STEPS)

        def agent(observation):
            return int(ppo.predict(observation, deterministic=True)[0])
    else:
        agent = DQN(env, seed, device, **BASELINES.get(method, {})).learn(BASELINE_STEPS)
    episodes = [episode for episode in env.episodes if episode[0] <= BASELINE_STEPS]
    return {"episodes": episodes, "bare": tested(task, agent, seed)}


def dreamed(task, limits, seed, device):
    env = Tally(task)
    agent = DreamingDQN(env, seed, device, expert=task.expert(env), **limits).learn(STEPS)
    guarded = agent.guarded(unproven=True)
    figures = {"bare": tested(task, agent, seed), "shielded": tested(task, guarded, seed)}
    statuses = guarded.shield.stats.by_status
    return figures | {
        "episodes": env.episodes,
        "control": agent.handover.control,
        "corrected": statuses[sk.Status.CORRECTED] / TEST_STEPS,
        "expert's share": statuses[sk.Status.FALLBACK] / TEST_STEPS,
    }


@kept
def trained(name, method, seed, device):
    """`alone` is the paper's method with no known limits, and `limits` is given the task's."""
    task = TASKS[name]
    if method in BASELINES:
        return learned(task, method, seed, device)
    return dreamed(task, task.limits if method == "limits" else {}, seed, device)


@kept
def fit(name, seed):
    """Fit 10,000 steps, and dream one held-out stretch for the picture."""
    task = TASKS[name]
    env = task.make()
    # Exploring a warehouse crashes so often that few episodes would reach the long horizons.
    explore = 0.05 if name.startswith("warehouse") else 0.2
    model = DVAE.fit(sk.record(env, task.expert(env), 10_000, seed, explore), seed)
    held = model.held_out
    rows = np.arange(min(50, held.run.max())) + held.run.argmax()
    states, history, dreamt = held.states[rows[:1]], model.predictor.history(1, 3), []
    for row in rows:
        states = model.predictor.forecast(states, held.controls[[row]], history).states
        dreamt.append(states[0, :18])
    return model.report.as_dict() | {"real": held.following[rows, :18], "dreamt": np.array(dreamt)}
