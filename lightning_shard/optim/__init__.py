"""The user's optimizers on sharded tables: row updates, clipping and partitioned dense state."""
