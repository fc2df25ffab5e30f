"""Replays plans: with NumPy on the host, or with generated kernels and libraries on a GPU."""
