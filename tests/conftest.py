import os

# The tests run side by side on small arrays, where a library's own threads only fight each other.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")
