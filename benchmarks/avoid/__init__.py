"""Avoid against hostile policies, with defaults, no backup and no fallback."""
