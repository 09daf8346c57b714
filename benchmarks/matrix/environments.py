"""One Gymnasium environment in the form that each adapter takes, with its own time set apart."""

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import VecEnvWrapper

from benchmarks.timing import clock


class Stopwatch:
    """Adds up the seconds that are spent beneath the shield, so that they can be left out."""

    def __init__(self):
        self.seconds = 0.0

    def apart(self, function, *arguments, **keywords):
        start = clock()
        result = function(*arguments, **keywords)
        self.seconds += clock() - start
        return result


class Single(gym.Wrapper):
    def __init__(self, env, watch):
        super().__init__(env)
        self.watch = watch

    def step(self, action):
        return self.watch.apart(self.env.step, action)


class SixValues(Single):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, 0.0, *rest


class Vector(gym.vector.VectorWrapper):
    def __init__(self, env, watch):
        super().__init__(env)
        self.watch = watch

    def step(self, actions):
        return self.watch.apart(self.env.step, actions)


class Baselines(VecEnvWrapper):
    def __init__(self, venv, watch):
        super().__init__(venv)
        self.watch = watch

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.watch.apart(self.venv.step_wait)


class Parallel(ParallelEnv):
    """Each agent has an environment to itself, and leaves when its episode ends."""

    def __init__(self, envs, watch):
        self.envs, self.watch, self.metadata = dict(enumerate(envs)), watch, {}
        self.possible_agents = list(self.envs)
        self.state_space = envs[0].observation_space

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return self.envs[0].action_space

    def state(self):
        return self.observations[0]

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs)).tolist()
        self.observations = {a: env.reset(seed=seeds[a])[0] for a, env in self.envs.items()}
        return self.observations, {agent: {} for agent in self.agents}

    def step(self, actions):
        return self.watch.apart(self._step, actions)

    def _step(self, actions):
        steps = {agent: self.envs[agent].step(actions[agent]) for agent in self.agents}
        results = [{agent: step[field] for agent, step in steps.items()} for field in range(5)]
        self.observations = results[0]
        self.agents = [agent for agent, step in steps.items() if not (step[2] or step[3])]
        return tuple(results)
