"""Guards that the reference shield does not reach."""
