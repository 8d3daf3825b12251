"""Numba kernels over arrays. They release the GIL and allocate nothing."""
