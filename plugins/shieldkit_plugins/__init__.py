"""Built-in constraints, projectors and risk scorers."""
