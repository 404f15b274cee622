"""PyTorch calling jitcore: what `wrap("torch", "jitcore")` makes."""
