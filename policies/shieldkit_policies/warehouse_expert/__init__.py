"""The careful controller that a warehouse would already have."""

from shieldkit_policies.warehouse_expert.expert import WarehouseExpert

__all__ = ["WarehouseExpert"]
