"""What a call means: its operands, its options, its checks and its formula. It needs only NumPy."""
