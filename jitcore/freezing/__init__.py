"""`freeze`: recording a function's launches, and replaying them."""
