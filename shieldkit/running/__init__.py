"""What a shield needs to run for months: updates, saved state, overrides and a deadline."""
