"""PPO's policies for the running robots, trained as in `benchmarks.speed_limits`."""

import pickle
from functools import partial

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.speed_limits import ENVS, LIMITS, NETWORK, SETTINGS, Penalised

STEPS = 200_000


def made(task, run):
    env = gym.make(task)
    return Penalised(env, LIMITS[task]) if run == "penalised" else env


def trained(task, run, folder):
    """Return a "bare" or a "penalised" policy. Training takes a minute, so the folder keeps it."""
    path = folder / f"{task}-{run}.zip"
    scales = path.with_suffix(".normaliser")
    if not scales.exists():
        envs = VecNormalize(DummyVecEnv([partial(made, task, run)] * ENVS))
        folder.mkdir(parents=True, exist_ok=True)
        PPO("MlpPolicy", envs, policy_kwargs=NETWORK, seed=0, **SETTINGS).learn(STEPS).save(path)
        envs.save(scales)
    model, normaliser = PPO.load(path, device="cpu"), pickle.loads(scales.read_bytes())
    return lambda seen: model.predict(normaliser.normalize_obs(seen), deterministic=True)[0]
