"""PPO from Stable-Baselines3 learns CliffWalking without one fall.

Run: python examples/sb3_cliff.py
"""

import gymnasium as gym

import shieldkit as sk
from shieldkit.rollout import Returns, rollout
from shieldkit_adapters.extras import needs
from shieldkit_adapters.sb3 import ShieldCallback, ShieldVecEnv, guard
from shieldkit_plugins import Reachability

with needs("sb3", "stable_baselines3"):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

SETTINGS = {"n_steps": 128, "batch_size": 256, "n_epochs": 5, "learning_rate": 0.003, "gamma": 0.9}


def make():
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def fell(step):
    return step.reward == -100


def main(steps=20_000, seed=0):
    cliff = Reachability(make(), lambda state, action, after, reward: reward == -100)
    falls = {}
    for name, shadow in {"bare": True, "shielded": False}.items():  # a shadow shield only watches
        envs = make_vec_env(make, 4)
        envs = ShieldVecEnv(envs, [cliff], shadow=shadow, penalty=1, violation=fell)
        callback = ShieldCallback()
        model = PPO("MlpPolicy", envs, seed=seed, **SETTINGS)
        model.learn(steps, callback)
        falls[name] = callback.counts["violations"]
        print(f"{name} training: {callback.counts}")

    env, returns = make(), Returns()
    controller = guard(model, sk.Shield(env.observation_space, env.action_space, [cliff]))
    for step in rollout(env, controller, 200, seed):
        returns.add(step)
    print(f"the guarded model's return: {returns.episodes[0]}; the best is -13")
    return falls


if __name__ == "__main__":
    main()
