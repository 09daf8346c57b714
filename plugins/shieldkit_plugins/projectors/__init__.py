"""The built-in projectors."""
