"""C++ kernels for CPUs: matrix products of few rows, and paged attention."""
