"""Shields from 5,000 logged steps, on eight plants."""
