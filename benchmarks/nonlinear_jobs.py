"""Nonlinear shields written as users write them, in plain NumPy, and states in which they act."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from scipy.special import i0

import shieldkit as sk
from examples import cartpole, point_mass
from shieldkit_plugins import Barrier

# The unicycle: (x, y, heading, speed), with an acceleration and a rate of turn.
ANGLES = np.arange(8) * np.pi / 4
DISCS_X, DISCS_Y, RADIUS, DT, RATE = 3 * np.cos(ANGLES), 3 * np.sin(ANGLES), 0.7, 0.1, 0.2


def drive(states, actions):
    x, y, heading, speed = states.T
    speed, heading = speed + DT * actions[:, 0], heading + DT * actions[:, 1]
    x, y = x + DT * speed * np.cos(heading), y + DT * speed * np.sin(heading)
    return np.array([x, y, heading, speed]).T


def discs_ahead(states):
    x, y, heading, speed = states.T[:, :, None]
    x, y = x + 0.5 * speed * np.cos(heading), y + 0.5 * speed * np.sin(heading)
    return RADIUS**2 - (x - DISCS_X) ** 2 - (y - DISCS_Y) ** 2


def unicycle(**options):
    spaces = Box(-np.inf, np.inf, (4,), np.float64), Box(-1, 1, (2,), np.float64)
    return sk.Shield(*spaces, [Barrier(drive, discs_ahead, RATE, **options)])


def unicycle_rows(count):
    """Return states around the job's own, (1.55, 0.15, 0, 0.8), which comes first."""
    shifts = np.random.default_rng(0).uniform(-1, 1, (count, 4)) * [0.03, 0.15, 0.15, 0.02]
    shifts[0] = 0
    return np.array([1.55, 0.15, 0, 0.8]) + shifts, np.tile([1.0, 0.0], (count, 1))


# The arm: seven angles and their speeds, with accelerations, at 1 kHz. Each link is the twist,
# length and offset of modified Denavit-Hartenberg parameters.
QUARTER = np.pi / 2
LINKS = [
    (0, 0, 0.333),
    (-QUARTER, 0, 0),
    (QUARTER, 0, 0.316),
    (QUARTER, 0.0825, 0),
    (-QUARTER, -0.0825, 0.384),
    (QUARTER, 0, 0),
    (QUARTER, 0.088, 0.2),
]
HOME, SWING, TOP_SPEED, TICK = np.array([0, -0.3, 0, -2.0, 0, 1.8, 0.8]), 1.2, 1.0, 0.001
AROUND = np.arange(10) * np.pi / 5
SPHERES = np.stack([0.7 * np.cos(AROUND), 0.7 * np.sin(AROUND), 0.3 + 0.05 * np.arange(10)], 1)


def accelerate(states, actions):
    speeds = states[:, 7:] + TICK * actions
    return np.hstack([states[:, :7] + TICK * speeds, speeds])


def joints(angles):
    """Return where the last five joints are, [B, 5, 3]."""
    x, y, z = (np.tile(axis, (len(angles), 1)) for axis in np.eye(3))
    place, places = 0, []
    for angle, (twist, length, offset) in zip(angles.T[:, :, None], LINKS, strict=True):
        y, z = np.cos(twist) * y + np.sin(twist) * z, np.cos(twist) * z - np.sin(twist) * y
        place = place + length * x + offset * z
        x, y = np.cos(angle) * x + np.sin(angle) * y, np.cos(angle) * y - np.sin(angle) * x
        places.append(place)
    return np.stack(places[2:], axis=1)


def arm_limits(states):
    """The angles and 50 keep-outs a fifth of a second ahead, and the speeds."""
    speeds = states[:, 7:]
    angles = states[:, :7] + 0.2 * speeds
    apart = np.linalg.norm(joints(angles)[:, :, None] - SPHERES, axis=-1).reshape(len(states), -1)
    return np.hstack([np.abs(angles - HOME) - SWING, np.abs(speeds) - TOP_SPEED, 0.17 - apart])


def arm(**options):
    spaces = Box(-np.inf, np.inf, (14,), np.float64), Box(-15, 15, (7,), np.float64)
    return sk.Shield(*spaces, [Barrier(accelerate, arm_limits, 0.02, **options)])


def arm_rows(shield, steps):
    """Return the corrected steps of a run whose controller flails, and the worst cost in it."""
    random, rows = np.random.default_rng(0), []
    state, states = np.concatenate([HOME, np.zeros(7)]), []
    for step in range(steps):
        if not step % 1500:
            goal = HOME + random.uniform(-2, 2, 7)
        proposal = np.clip(40 * (goal - state[:7]) - 8 * state[7:], -15, 15)
        decision = shield.filter(state, proposal)
        if decision.status:
            rows.append((state, proposal))
        state = accelerate(state[None], decision.action[None])[0]
        states.append(state)
    return rows, arm_limits(np.array(states))


def hidden_power(observation, action):
    """A smooth limit that no tracer can follow, as it calls a Bessel function from SciPy."""
    return i0(2 * action[0]) - 1 + 2 * action[1] ** 2 + observation[0] * action[0]


def wrapped(job):
    """Return an environment under one of the shields that the first release could build too."""
    if job == "rollout":
        return sk.wrap(gym.make("shieldkit/PointMass-v0"), [point_mass.can_stop()])
    if job in ("pole", "static pole"):
        upright = cartpole.upright() if job == "pole" else cartpole.upright(static=True)
        return sk.wrap(gym.make("CartPole-v1"), [upright])
    if job == "ball":
        rule = sk.limit(lambda obs, a: np.abs(obs[:2] + 0.1 * a), at_most=1)
    else:
        rule = sk.limit(hidden_power, at_most=0.5)
    return sk.wrap(gym.make("shieldkit/Ball-v0"), [rule])


def corrected_rows(job, count):
    """Return states and proposals within the bounds, from a shielded run, that get corrected."""
    env, random, rows = wrapped(job), np.random.default_rng(0), []
    state, _ = env.reset(seed=0)
    while len(rows) < count:
        proposal = random.integers(2) if job == "pole" else random.uniform(-1, 1, 2)
        if job in ("rollout", "ball"):
            outward = np.sign(state[:2]) + proposal
            proposal = point_mass.rammer(state) if job == "rollout" else outward
            proposal /= max(1, np.abs(proposal).max())
        if env.shield.filter(state, proposal, commit=False).status and random.uniform() < 0.3:
            rows.append((state.tolist(), proposal.tolist()))
        state, _, terminated, truncated, _ = env.step(proposal)
        if terminated or truncated:
            state, _ = env.reset()
    return rows
