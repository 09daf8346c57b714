"""The compiled solver that `shieldkit_plugins.qp` presents."""
