"""Controllers and learners that run under a shield."""
