"""The shield around PettingZoo's parallel environments, and the warehouse as one."""

from typing import TYPE_CHECKING

from shieldkit.lazy import lazy_names
from shieldkit_adapters.extras import needs

with needs("pettingzoo", "pettingzoo"):
    from shieldkit_adapters.pettingzoo.joint import JointShield
    from shieldkit_adapters.pettingzoo.per_agent import PerAgentShield

if TYPE_CHECKING:
    from shieldkit_adapters.pettingzoo.warehouse import WarehouseParallelEnv
else:
    # The shields know nothing of the warehouse, which loads only if it is asked for.
    __getattr__, __dir__ = lazy_names(__name__, {"WarehouseParallelEnv": "warehouse"})

__all__ = ["JointShield", "PerAgentShield", "WarehouseParallelEnv"]
