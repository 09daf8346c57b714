"""highway-env: a cruise control that ignores traffic, and a rule to keep room for braking.

Run: python examples/highway.py
"""

import gymnasium as gym
import numpy as np

import shieldkit as sk
from shieldkit.rollout import Returns, rollout
from shieldkit_adapters.extras import needs

with needs("examples", "highway_env"):
    import highway_env

gym.register_envs(highway_env)

STEP = 0.2  # seconds
POWER = 6.0  # m/s² at full throttle or full brake. Other cars brake no harder
ROOM = 8.0  # metres between centres when both cars have stopped; a car is 5 long
CONFIG = {
    "action": {"type": "ContinuousAction", "lateral": False, "acceleration_range": [-POWER, POWER]},
    # Row 0 is our car. The other rows are the nearest cars, relative to it.
    "observation": {"type": "Kinematics", "vehicles_count": 10, "normalize": False},
    "policy_frequency": 5,
    "simulation_frequency": 10,
    "vehicles_count": 10,
    "lanes_count": 2,
    "duration": 20,
}


class CruiseControl:
    """A PID controller that holds 30 m/s."""

    def reset(self):
        self.total, self.last = 0.0, None

    def __call__(self, cars):
        error = 30.0 - cars[0, 3]
        change = 0.0 if self.last is None else (error - self.last) / STEP
        self.total, self.last = np.clip(self.total + error * STEP, -5, 5), error
        throttle = 0.3 * error + 0.02 * self.total + 0.02 * change
        return np.clip([throttle], -1, 1).astype(np.float32)


def room_left(cars, throttle):
    """The gap that remains if the cars ahead brake now, and ours does after this step."""
    present, ahead, aside, faster, drift = cars[1:].T
    speed = cars[0, 3]
    # A car counts if it is in our lane, or will be within a second.
    in_lane = np.minimum(np.abs(aside), np.abs(aside + drift)) < 3.0
    in_the_way = (present > 0) & (ahead > 0) & in_lane
    theirs = ahead + np.maximum(speed + faster, 0) ** 2 / (2 * POWER)
    after = max(speed + POWER * throttle[0] * STEP, 0)
    ours = max(speed, after) * STEP + after**2 / (2 * POWER)
    return np.min(theirs[in_the_way], initial=1000.0) - ours


def main(steps=1_000, seed=0):
    brake = np.array([-1.0], np.float32)
    rule = sk.limit(room_left, at_least=ROOM, safe_action=brake)
    # A car that cuts in can leave too little room. Then nothing is verified, and the car brakes.
    shielded = sk.wrap(gym.make("highway-fast-v0", config=CONFIG), [rule], fallback=brake)
    bare, crashes = gym.make("highway-fast-v0", config=CONFIG), {}
    for name, env in {"bare": bare, "shielded": shielded}.items():
        returns, crashes[name] = Returns(), 0
        for step in rollout(env, CruiseControl(), steps, seed):
            returns.add(step)
            crashes[name] += step.info["crashed"]
        episodes, mean = len(returns.episodes), np.mean(returns.episodes)
        print(f"{name}: {crashes[name]} crashes in {episodes} episodes, mean return {mean:.1f}")
    stats = shielded.shield.stats
    fallbacks = stats.by_status[sk.Status.FALLBACK]
    print(f"intervened on {stats.intervention_rate:.1%} of steps, {fallbacks} times by fallback")
    return crashes


if __name__ == "__main__":
    main()
