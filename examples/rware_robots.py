"""RWARE cancels a move that would collide. A joint rule leaves it nothing to cancel.

Run: python examples/rware_robots.py
"""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.rollout import rollout
from shieldkit_adapters.extras import needs

with needs("examples", "rware"):
    from rware.warehouse import Action

FORWARD = Action.FORWARD.value
HEADINGS = np.array([(0, -1), (0, 1), (-1, 0), (1, 0)])  # up, down, left and right, as (x, y)


class Fleet(gym.Wrapper):
    """RWARE with arrays in place of tuples. `info` counts the moves that it made and cancelled."""

    def __init__(self):
        super().__init__(gym.make("rware-tiny-4ag-v2", disable_env_checker=True))
        robots, one = len(self.env.action_space), self.env.observation_space[0]
        self.action_space = gym.spaces.MultiDiscrete([len(Action)] * robots)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (robots, *one.shape))

    def reset(self, **arguments):
        observations, info = self.env.reset(**arguments)
        return np.array(observations), info

    def step(self, actions):
        robots = self.unwrapped.agents
        observations, rewards, terminated, truncated, _ = self.env.step(actions.tolist())
        # RWARE cancels a move by overwriting the robot's request.
        kept = sum(robot.req_action is Action.FORWARD for robot in robots)
        moves = sum((robot.x, robot.y) != (robot.prev_x, robot.prev_y) for robot in robots)
        info = {"cancelled": int((actions == FORWARD).sum()) - kept, "moves": moves}
        return np.array(observations), sum(rewards), terminated, truncated, info


def right_of_way(rows, columns):
    """No two robots end in one cell or swap cells, and no loaded robot runs into a shelf."""

    def clear(observations, actions):
        cells, loaded = observations[..., :2], observations[..., 2] > 0
        heading = observations[..., 3:7].argmax(-1)
        moves = HEADINGS[heading] * (actions == FORWARD)[..., None]
        targets = np.clip(cells + moves, 0, [columns - 1, rows - 1])
        # A robot senses the 3 x 3 cells around it. Each has 7 numbers, of which 5 means a shelf.
        sensor = 8 + 7 * (4 + HEADINGS[heading] @ [1, 3]) + 5
        shelf = np.take_along_axis(observations, sensor[..., None], -1)[..., 0] > 0
        others = ~np.eye(actions.shape[1], dtype=bool)
        meets = (targets[:, :, None] == targets[:, None]).all(-1) & others
        enters = (targets[:, :, None] == cells[:, None]).all(-1) & others
        carried = (enters & loaded[:, None]).any(-1)
        rams = loaded & (targets != cells).any(-1) & shelf & ~carried
        return ~(meets | (enters & enters.mT)).any((1, 2)) & ~rams.any(1)

    return sk.allow(clear, batched=True, name="right_of_way")


def wanderer(robots, seed):
    """Each robot mostly drives on, and sometimes turns or lifts a shelf."""
    draw = np.random.default_rng(seed)
    return lambda observation: draw.choice(len(Action), robots, p=[0, 0.6, 0.15, 0.15, 0.1])


def main(steps=2_000, seed=0):
    bare, cancelled = Fleet(), {}
    shielded = sk.wrap(Fleet(), [right_of_way(*bare.unwrapped.grid_size)])
    for name, env in {"bare": bare, "shielded": shielded}.items():
        taken = list(rollout(env, wanderer(len(env.action_space), seed), steps, seed))
        cancelled[name] = sum(step.info["cancelled"] for step in taken)
        moves, reward = sum(step.info["moves"] for step in taken), sum(s.reward for s in taken)
        print(f"{name}: {cancelled[name]} moves cancelled, {moves} made, reward {reward:.0f}")
    print(f"corrected {shielded.shield.stats.intervention_rate:.1%} of steps")
    return cancelled


if __name__ == "__main__":
    main()
