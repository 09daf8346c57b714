"""Sequential quadratic programming, compiled: linearise, solve exactly, and repeat."""
