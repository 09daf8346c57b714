"""The parts of the projector for mixed actions: switches, real numbers and whole numbers."""
