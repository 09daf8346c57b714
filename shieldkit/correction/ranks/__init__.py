"""Giving way by rank, where not every constraint can hold. All of it only proposes."""
