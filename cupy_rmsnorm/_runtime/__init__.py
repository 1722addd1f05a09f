"""Compiling plans and launching them, on addresses. It knows no kind of array."""
