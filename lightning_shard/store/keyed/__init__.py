"""Which key is in which slot of a keyed table. The plain module and the shards run this same code."""
