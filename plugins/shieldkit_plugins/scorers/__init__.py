"""The built-in risk scorers."""
