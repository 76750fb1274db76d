"""Checkpoints: their format, the places that keep them, and the code that writes and reads them."""
