"""A problem and a GPU's limits in, kernel variants and launches out. Pure: no CuPy and no GPU."""
