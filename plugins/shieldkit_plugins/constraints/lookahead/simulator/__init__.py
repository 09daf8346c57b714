"""A private copy of an environment as the model of `Avoid`."""
