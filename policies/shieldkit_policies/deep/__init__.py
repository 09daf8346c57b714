"""Learners that keep their action values in a torch network."""
