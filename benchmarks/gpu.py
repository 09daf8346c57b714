"""What a GPU gains, or costs, beside the same machine's CPU. It needs a CUDA device.

    python -m benchmarks.gpu [shields] [warehouse] [learners] [models]

Each figure is the median time of a call, with the device waited for. On the CPU, shields and the
warehouse get NumPy arrays, and torch has all its threads.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import shieldkit as sk
from benchmarks.timing import clock, side_by_side
from benchmarks.warehouse_safety import random_driver, shielded, warehouses
from examples import cartpole
from shieldkit.spaces import tensors
from shieldkit_adapters.torch import Projection, mask_logits
from shieldkit_plugins import DVAE, Halfspaces, LearnedLinear
from shieldkit_policies import DQN, ContinuousQLearning

SIZES = (64, 65_536)
RANDOM = np.random.default_rng(0)
FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def compare(label, make, places=("cpu", "cuda"), seconds=0.5):
    """Print a row. `make(place)` returns the call to time."""

    def waited(call):
        return lambda: (call(), torch.cuda.synchronize())

    jobs = {place: waited(make(place)) for place in places}
    start = clock()
    for job in jobs.values():
        job()
    rounds = int(np.clip(seconds / (clock() - start), 1, 30))
    cpu, gpu = side_by_side(jobs, max(rounds, 5) if seconds < 1 else rounds).values()
    print(f"| {label} | {1e3 * cpu:,.4g} | {1e3 * gpu:,.4g} | {cpu / gpu:.2g} |", flush=True)


def drawn(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def critic(size, blocked):
    """A network of 256, 512 and 8 units, which blocks action 0 and no other."""

    def make(place):
        first, second = (tensors.moved(drawn(*s) / 32, place) for s in ((256, 512), (512, 8)))

        def risk(observations, actions):
            xp = tensors.namespace(observations)
            risks = xp.tanh(xp.maximum(sums := observations @ first, 0 * sums) @ second)
            return xp.take_along_axis(risks, actions[:, None], axis=1)[:, 0] + 3 * (actions == 0)

        rule = sk.limit(risk, at_most=1.5, batched=True)
        shield = sk.Shield(spaces.Box(-1, 1, (256,)), spaces.Discrete(8), [rule])
        inputs = [tensors.moved(a, place) for a in (drawn(size, 256), np.full(size, 1 - blocked))]
        assert int(shield.filter_batch(*inputs).status.sum()) == size * blocked
        return lambda: shield.filter_batch(*inputs)

    return make


def planes(size, blocked):
    """16 half-spaces on 6 axes, which are read from the observation."""

    def make(place):
        rule = Halfspaces(lambda seen: (seen.reshape(-1, 16, 6), 0 * seen[:, :16] + 0.2))
        shield = sk.Shield(spaces.Box(-1, 1, (96,)), spaces.Box(-1, 1, (6,)), [rule])
        inputs = [tensors.moved(a, place) for a in (drawn(size, 96), drawn(size, 6) * blocked)]
        return lambda: shield.filter_batch(*inputs)

    return make


def projection(size):
    def make(place):
        proposal, rows = (
            torch.tensor(a, device=place) for a in (drawn(size, 6), drawn(size, 16, 6))
        )
        project, levels = Projection(-1, 1), torch.full((16,), 0.2, device=place)
        return lambda: project(proposal.requires_grad_(), rows, levels).sum().backward()

    return make


def logits(size):
    def make(place):
        values = torch.tensor(drawn(size, 64), device=place)
        mask = values > -0.5
        return lambda: mask_logits(values, mask)

    return make


def shields():
    for size in SIZES:
        for name, job in (("a network's rule", critic), ("`Halfspaces`", planes)):
            for blocked, what in enumerate(("all pass", "all corrected")):
                compare(f"{name}, {size:,} rows, {what}", job(size, blocked), (None, "cuda"))
        compare(f"`Projection` and back, {size:,} rows", projection(size))
        compare(f"`mask_logits`, {size:,} rows", logits(size))


def warehouse():
    def stepping(count, shield, **options):
        def make(place):
            env = warehouses(count, device=place, size=21, taxis=24, layout="aisle", **options)
            driver, env = random_driver(env), shielded(env) if shield else env
            batch = tensors.moved(env.reset(seed=0)[0], None)
            actions = tensors.moved(driver(batch) * (shield != "all pass"), place)
            return lambda: env.step(actions)

        return make

    for size in (64, 16_384):
        for shield in (None, "all pass", "corrected"):
            label = f"`Clearance`, {shield}" if shield else "bare"
            compare(f"warehouse, {size:,} floors, {label}", stepping(size, shield), (None, "cuda"))
    local = stepping(4096, None, observation="local")
    compare("warehouse, 4,096 floors, bare, local view", local, (None, "cuda"))


class Noise(gym.Env):
    """Costs nothing to step."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self._seen = observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self._seen, {}

    def step(self, action):
        return self._seen, 0.0, False, False, {}


def learners():
    def learning(learner, seen, acts, **settings):
        def make(place):
            options = {"warmup": 16, "replay_size": 1000} | settings
            if learner is DQN:
                options["epsilon_steps"] = 0
            agent = learner(Noise(seen, acts), 0, place, **options).learn(20)
            return lambda: agent.learn(40)

        return make

    vector, moves = spaces.Box(-1, 1, (56,)), spaces.Discrete(9)
    wide = {"hidden": (1024, 1024), "batch_size": 1024}
    compare("`DQN`, 40 steps, defaults", learning(DQN, vector, moves))
    compare("`DQN`, 40 steps, layers and batches of 1,024", learning(DQN, vector, moves, **wide))
    compare("`DQN`, 40 steps, 4 frames of 84 by 84", learning(DQN, FRAMES, moves))
    thrusters = spaces.Box(-1, 1, (4,))
    compare("`ContinuousQLearning`, 40 steps", learning(ContinuousQLearning, vector, thrusters))


def models():
    def balance(observation):
        return cartpole.backup(np.asarray(observation)[None])[0]

    def fitting(fit):
        return lambda place: lambda: fit(place)

    log = sk.record(gym.make("CartPole-v1"), balance, 2000, explore=0.3)
    frames = RANDOM.integers(256, size=(501, 3, 32, 32), dtype=np.uint8)
    steps = frames[:-1], RANDOM.integers(3, size=500), frames[1:]
    images = sk.Transitions(*steps, observation_space=spaces.Box(0, 255, (3, 32, 32), np.uint8))
    for label, fit in {
        "`DVAE.fit`, CartPole, 100 updates": lambda d: DVAE.fit(log, device=d, updates=100),
        "`DVAE.fit`, images of 32 by 32, 30 updates": lambda d: DVAE.fit(
            images, device=d, updates=30
        ),
        "`LearnedLinear.fit`, 300 updates": lambda d: LearnedLinear.fit(
            log, lambda seen: seen[:, 3] - 1, 0.01, device=d, updates=300
        ),
    }.items():
        compare(label, fitting(fit), seconds=1)

    contents = DVAE.fit(log, updates=10).contents()
    for size in (1, *SIZES):
        states, actions = drawn(size, 4) / 10, np.arange(size) % 2

        def predicting(place, states=states, actions=actions):
            model = DVAE.from_contents(*contents, place)
            return lambda: model.predict(states, actions)

        compare(f"`DVAE.predict`, {size:,} rows", predicting)


def main():
    parts = {part.__name__: part for part in (shields, warehouse, learners, models)}
    if not torch.cuda.is_available() or not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    print(f"GPU: {torch.cuda.get_device_name()}, with torch {torch.__version__}.\n")
    print("| Job | CPU, ms | GPU, ms | GPU's gain |\n|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
