"""Random numbers."""

from jitcore.random.generator import Generator

__all__ = ["Generator"]
