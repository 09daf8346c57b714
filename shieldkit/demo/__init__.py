"""The scenes that `shieldkit demo` shows. Each runs one reckless controller bare and shielded."""
