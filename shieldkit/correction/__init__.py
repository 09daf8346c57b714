"""Proposing another action. Nothing here can release one: the kernel verifies it first."""
