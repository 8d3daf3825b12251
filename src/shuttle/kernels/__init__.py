"""What all Numba kernels share: how they are compiled, their unsafe steps and their buffers."""
