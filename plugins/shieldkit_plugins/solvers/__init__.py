"""The numerical methods behind the projector for `Box` actions."""
