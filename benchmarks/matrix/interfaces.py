"""The ways in which users reach a shield.

Each is a generator. It sets up, yields the shield, and then yields one call after another as a
function and its arguments. What it does in between, such as a reset, is not timed.
"""

import contextlib
import functools
import io
import itertools
import json

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

import shieldkit as sk
from benchmarks.matrix import environments
from benchmarks.timing import clock
from shieldkit.cli.main import main
from shieldkit.config.shield_config import load_config
from shieldkit_adapters import sb3, six_values
from shieldkit_adapters.pettingzoo import JointShield, PerAgentShield
from shieldkit_adapters.torch import Projection, mask_logits

#: A held action runs into walls and holes, which a fresh one at each step seldom does.
HELD_STEPS = 8


def _held(space, seed, *lead):
    """Yield seeded random actions [*lead, ...], each held for a few steps."""
    generator = np.random.default_rng(seed)
    while True:
        if isinstance(space, gym.spaces.Box):
            actions = generator.uniform(space.low, space.high, (*lead, *space.shape))
        else:
            choices = space.nvec if space.shape else space.n
            actions = generator.integers(choices, size=(*lead, *space.shape))
        yield from itertools.repeat(actions.astype(space.dtype), HELD_STEPS)


@functools.cache
def _visited(setting, seed, count=2000):
    """Return the states of an unshielded run and its proposals, shuffled."""
    env = setting.make()
    policy = _held(env.action_space, seed)
    log = sk.record(env, lambda observation: next(policy), steps=count, seed=seed)
    order = np.random.default_rng(seed).permutation(len(log))
    return log.observations[order], log.actions[order]


@functools.cache
def _makers(setting, count):
    """Return makers of environments that all cells share, since making them takes longest."""
    return [functools.cache(setting.make) for _ in range(count)]


@functools.cache
def _model(setting):
    return PPO("MlpPolicy", setting.make(), n_steps=64, device="cpu", seed=0)


class Scene:
    """One case at one size, built once for all interfaces."""

    def __init__(self, case, setting, seed):
        self.case, self.setting, self.seed = case, setting, seed
        self.path, self.env = case.write(setting), setting.make()
        self.options = load_config(self.path).options(self.env, {})
        self.constraints = self.options.pop("constraints")
        self.observations, self.proposals = _visited(setting, seed)
        self.watch = environments.Stopwatch()

    def shield(self):
        spaces = self.env.observation_space, self.env.action_space
        return sk.Shield(*spaces, self.constraints, **self.options)

    def shielded(self, wrap, env):
        # The stopwatch is no part of the job, so the shield is not to watch its `step`.
        timed = [] if isinstance(env, environments.Parallel) else [type(env).__name__]
        return wrap(env, self.constraints, allow_wrappers=timed, **self.options)

    def policy(self, *lead):
        return _held(self.env.action_space, self.seed, *lead)

    def singles(self):
        return itertools.cycle(zip(self.observations, self.proposals, strict=True))

    def batches(self, rows, convert=np.asarray):
        for start in itertools.count(0, rows):
            index = np.arange(start, start + rows) % len(self.proposals)
            yield convert(self.observations[index]), convert(self.proposals[index])


def filter_one(scene, rows):
    with scene.shield() as shield:
        yield shield
        for pair in scene.singles():
            yield shield.filter, *pair


def mask_one(scene, rows):
    yield (shield := scene.shield())
    for observation, _ in scene.singles():
        yield shield.mask, observation


def guard(scene, rows):
    with scene.shield() as shield:
        yield shield
        guarded = shield.guard(lambda observation, proposal: proposal)
        yield from _guarding(scene, guarded, scene.policy())


def sb3_guard(scene, rows):
    with scene.shield() as shield:
        yield shield
        yield from _guarding(scene, sb3.guard(_model(scene.setting), shield, deterministic=False))


def _guarding(scene, guarded, *arguments):
    observation, _ = scene.env.reset(seed=scene.seed)
    while True:
        yield guarded, observation, *map(next, arguments)
        observation, _, terminated, truncated, _ = scene.env.step(guarded.decision.action)
        if terminated or truncated:
            observation, _ = scene.env.reset()
            guarded.reset()


def _stepping(scene, wrap, kind):
    with scene.shielded(wrap, kind(scene.setting.make(), scene.watch)) as env:
        yield env.shield
        env.reset(seed=scene.seed)
        for action in scene.policy():
            *_, terminated, truncated, _ = yield env.step, action[()]
            if terminated or truncated:
                env.reset()


def wrap_one(scene, rows):
    return _stepping(scene, sk.wrap, environments.Single)


def wrap_six(scene, rows):
    return _stepping(scene, six_values.wrap, environments.SixValues)


def filter_batch(scene, rows, convert=np.asarray):
    with scene.shield() as shield:
        yield shield
        for pair in scene.batches(rows, convert):
            yield shield.filter_batch, *pair


def mask_batch(scene, rows):
    yield (shield := scene.shield())
    for observations, _ in scene.batches(rows):
        yield shield.mask, observations


def masked_logits(scene, rows):
    yield (shield := scene.shield())
    logits = torch.zeros(rows, scene.env.action_space.n, requires_grad=True)
    for observations, _ in scene.batches(rows, torch.from_numpy):
        yield lambda seen: mask_logits(logits, shield.mask(seen), fallback=0), observations


def projection(scene, rows):
    """Both passes of the differentiable layer, on the same rows."""
    yield None
    layer, fixed = Projection(-1.0, 1.0), scene.constraints[0].halfspaces(None)
    normals, offsets = map(torch.from_numpy, fixed)
    for _, proposals in scene.batches(rows, torch.from_numpy):
        yield lambda p: layer(p, normals, offsets).sum().backward(), proposals.requires_grad_()


def wrap_vector(scene, rows):
    setting = scene.setting
    if gym.spec(setting.env_id).vector_entry_point:
        inner = gym.make_vec(setting.env_id, rows, **setting.keywords)
    else:
        inner = gym.vector.SyncVectorEnv(_makers(setting, rows))
    env = scene.shielded(sk.wrap, environments.Vector(inner, scene.watch))
    yield from _stepping_rows(scene, env, rows, lambda: env.reset(seed=scene.seed))


def sb3_vec_env(scene, rows):
    inner = environments.Baselines(DummyVecEnv(_makers(scene.setting, rows)), scene.watch)
    env = scene.shielded(sb3.ShieldVecEnv, inner)
    yield from _stepping_rows(scene, env, rows, lambda: (env.seed(scene.seed), env.reset()))


def _stepping_rows(scene, env, rows, reset):
    with contextlib.closing(env):
        yield env.shield
        reset()
        for actions in scene.policy(rows):
            yield env.step, actions


def pettingzoo(scene, rows, wrap=PerAgentShield):
    inner = environments.Parallel([make() for make in _makers(scene.setting, rows)], scene.watch)
    with contextlib.closing(scene.shielded(wrap, inner)) as env:
        yield env.shield if wrap is JointShield else env.shields[0]
        seeds = itertools.count(scene.seed)
        env.reset(seed=next(seeds))
        for actions in scene.policy(rows):
            if len(env.agents) <= rows // 2:
                env.reset(seed=next(seeds))
            yield env.step, {agent: actions[agent] for agent in env.agents}


def command_line(scene, steps):
    """Run `shieldkit run` in this process. Return its seconds, and the share that it blocked."""
    setting, audit = scene.setting, scene.options["audit"]
    line = ["run", scene.path, "--env", setting.env_id, "--steps", steps, "--seed", scene.seed]
    line += [f"--env-arg={key}={value}" for key, value in setting.keywords.items()]
    line += ["--json", *(["--audit", audit] if audit else [])]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        start = clock()
        status = main(list(map(str, line)))
        seconds = clock() - start
    if status:
        raise RuntimeError(f"shieldkit {line} exited with {status}")
    return seconds, json.loads(output.getvalue())["intervention_rate"]


def _listed(scene):
    return isinstance(scene.env.action_space, gym.spaces.Discrete)


def _fixed_rows(scene):
    return scene.case.projector == "lagrangian"


ONE, BATCH, ENVS = None, (10, 100, 1000), (4, 16, 160)
#: By name: the generator, its rows at each size, and which scenes it serves if not all.
#: Those with rows run the usual problem; the others vary the problem. The last four never log.
INTERFACES = {
    "filter": (filter_one, ONE, None),
    "guard": (guard, ONE, None),
    "wrap": (wrap_one, ONE, None),
    "six_values": (wrap_six, ONE, None),
    "JointShield": (functools.partial(pettingzoo, wrap=JointShield), ONE, None),
    "sb3.guard": (sb3_guard, ONE, None),
    "filter_batch": (filter_batch, BATCH, None),
    "tensors": (functools.partial(filter_batch, convert=torch.from_numpy), BATCH, None),
    "wrap_vector": (wrap_vector, ENVS, None),
    "ShieldVecEnv": (sb3_vec_env, ENVS, None),
    "PerAgentShield": (pettingzoo, ENVS, None),
    "mask": (mask_one, ONE, _listed),
    "mask_batch": (mask_batch, BATCH, _listed),
    "mask_logits": (masked_logits, BATCH, _listed),
    "Projection": (projection, BATCH, _fixed_rows),
}
