"""Logs of what an environment did: from arrays, tables and npz files."""

from shieldkit.transitions.log import Transitions

__all__ = ["Transitions"]
