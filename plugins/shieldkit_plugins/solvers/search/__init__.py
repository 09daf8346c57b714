"""Searching where one descent is not enough: flat spots, yes/no rules and sets in pieces."""
