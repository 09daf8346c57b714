"""A constraint that is linear in the action, learned from logged transitions."""
