"""The front end for CuPy, NumPy and DLPack arrays."""
