"""A warehouse fleet that cannot crash."""
