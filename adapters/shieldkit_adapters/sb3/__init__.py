"""The shield in Stable-Baselines3."""

from shieldkit_adapters.extras import needs

with needs("sb3", "stable_baselines3"):
    from shieldkit_adapters.sb3.callback import ShieldCallback
    from shieldkit_adapters.sb3.model_guard import ModelGuard, guard
    from shieldkit_adapters.sb3.vec_env import ShieldVecEnv

__all__ = ["ModelGuard", "ShieldCallback", "ShieldVecEnv", "guard"]
