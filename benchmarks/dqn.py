"""DQN's steps per second on CartPole, beside Stable-Baselines3's doing the same work.

Both have a 256x256 network, batches of 64, an update for every 2 steps, 1-step targets, the Huber
loss, a gradient limit of 10, the same ε, and one torch thread.
"""

import gymnasium as gym
import stable_baselines3 as sb3
import torch

from benchmarks.timing import side_by_side, target
from shieldkit_policies import DQN

STEPS, WARMUP, EPSILON = 500, 200, 0.05


def ours(env):
    agent = DQN(
        env,
        device="cpu",
        hidden=(256, 256),
        batch_size=64,
        train_every=2,
        warmup=WARMUP,
        target_every=250,
        epsilon=EPSILON,
        epsilon_steps=0,
        learning_rate=1e-4,
        double=False,
        dueling=False,
        n_step=1,
        loss="huber",
    )
    return lambda: agent.learn(STEPS)


def theirs(env):
    model = sb3.DQN(
        "MlpPolicy",
        env,
        device="cpu",
        policy_kwargs={"net_arch": [256, 256]},
        batch_size=64,
        train_freq=2,
        gradient_steps=1,
        learning_starts=WARMUP,
        target_update_interval=500,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        learning_rate=1e-4,
        buffer_size=100_000,
        seed=0,
    )
    return lambda: model.learn(STEPS, reset_num_timesteps=False)


def main():
    torch.set_num_threads(1)
    jobs = {"ours": ours(gym.make("CartPole-v1")), "theirs": theirs(gym.make("CartPole-v1"))}
    rates = {name: STEPS / taken for name, taken in side_by_side(jobs, rounds=7).items()}
    beside = f"{rates['ours']:,.0f} and {rates['theirs']:,.0f} steps/s"
    ratio = rates["ours"] / rates["theirs"]
    target("DQN on CartPole, beside Stable-Baselines3", ratio, "x", at_least=1.5, beside=beside)


if __name__ == "__main__":
    main()
