"""The checkpoint format: writing, reading, where it is kept, and exporting it."""
