"""Models that are fitted to logs."""
