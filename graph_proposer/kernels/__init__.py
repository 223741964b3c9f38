"""Kernels for devices whose libraries lack them: matrix products of few rows, and paged attention."""
