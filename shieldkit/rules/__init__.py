"""Constraints that are made from plain functions."""
