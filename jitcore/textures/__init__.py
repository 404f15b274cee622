"""Textures: filtered look-ups in a tensor."""
