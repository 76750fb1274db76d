"""Talking to the other ranks.

The rest of the package uses three things here: a `Mesh` names the ranks, a `Channel` agrees with them on what happens
next, and `wire.py` moves tensors. The other files are the parts of a channel, and its stand-in between runs.
"""
