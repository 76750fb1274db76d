"""The user's optimizers on sharded tables: row updates, clipping and partitioned dense state.

Start at `adapter.py`, which hooks an optimizer's step. `table_state.py` holds that optimizer's state for the tables.
"""
