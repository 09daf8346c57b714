"""Constraints that look ahead through a dynamics function."""
