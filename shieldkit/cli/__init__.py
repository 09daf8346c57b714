"""The `shieldkit` command."""
