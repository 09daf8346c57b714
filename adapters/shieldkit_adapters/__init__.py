"""Adapters that put the shield inside other frameworks."""
