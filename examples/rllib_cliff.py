"""RLlib's PPO on CliffWalking, in two remote runners that each keep an audit file.

Run: python examples/rllib_cliff.py, and then: shieldkit audit summary rllib-audit
"""

import gymnasium as gym

from shieldkit import audit
from shieldkit_adapters.extras import needs
from shieldkit_adapters.rllib import local_ray, shielded
from shieldkit_plugins import Reachability

with needs("rllib", "ray"):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.connectors.env_to_module import FlattenObservations


def make(env_config):
    return gym.make("CliffWalking-v1", max_episode_steps=200)


@local_ray()
def main(iterations=20, folder="rllib-audit", runners=2):
    cliff = Reachability(make({}), lambda state, action, after, reward: reward == -100)
    config = (
        PPOConfig()
        .env_runners(
            num_env_runners=runners,
            env_to_module_connector=lambda env, spaces, device: FlattenObservations(),
        )
        .training(train_batch_size_per_learner=1000, num_epochs=5, lr=0.001, gamma=0.95)
        .rl_module(model_config={"fcnet_hiddens": [64]})
        .debugging(seed=0)
    )
    falls = {}
    for name, shadow in {"bare": True, "shielded": False}.items():  # a shadow shield only watches
        options = {"shadow": shadow, "audit": None if shadow else folder}
        safe = shielded(config, make, [cliff], violation=lambda s: s.reward == -100, **options)
        algorithm = safe.build_algo()
        for _ in range(iterations):
            results = algorithm.train()["env_runners"]
        algorithm.stop()
        falls[name] = results["shield"]["violations"]
        print(f"{name}: {results['shield']}, mean return {results['episode_return_mean']:.0f}")
    print(f"the runners' logs hold {audit.summary(folder).interventions} interventions")
    return falls


if __name__ == "__main__":
    main()
