"""Learning from a controller that already runs: watch it, dream, and take over gradually."""
