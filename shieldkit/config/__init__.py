"""From TOML files and plugins' hooks to the components of a shield."""
