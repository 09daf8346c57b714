"""The shield around PettingZoo's parallel environments, and the warehouse as one."""

from shieldkit_adapters.extras import needs

with needs("pettingzoo", "pettingzoo"):
    from shieldkit_adapters.pettingzoo.joint import JointShield
    from shieldkit_adapters.pettingzoo.per_agent import PerAgentShield
    from shieldkit_adapters.pettingzoo.warehouse import WarehouseParallelEnv

__all__ = ["JointShield", "PerAgentShield", "WarehouseParallelEnv"]
