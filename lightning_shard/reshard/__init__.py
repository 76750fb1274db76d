"""Choosing a plan for a live model, and moving its tables and their optimizer state there."""
