"""A runtime safety shield between any policy and any Gymnasium environment."""
