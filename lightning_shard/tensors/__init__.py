"""Tensor arithmetic and buffers that every layer above `plan` uses."""
