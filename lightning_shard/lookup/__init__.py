"""The way of a lookup: from `self.user(ids)` to the rows, and from the result's gradient back to their owners.

Forward:
1. `arguments.py` checks the call and describes it as a `Lookup`.
2. `autograd.look_up` puts that in the engine's queue, and returns a `Pending` tensor (`pending.py`).
3. The first use of any such tensor calls `LookupEngine.flush` (`engine.py`), which runs one `Round` (`round.py`).
4. The round groups the lookups into *routes* (`routing.py`). A route turns its ids into *keys*, which number the rows
   of all tables in a store, rank after rank (`routed_ids.py`, `fetched_ids.py`, `pooled_ids.py`).
   See Note [A routing key names a row's owner and slot].
5. The keys travel to their owners, where they become *slots*: places in that rank's part of the store. The owners read
   those rows and send them back (`messages.py`). A rank that asks for nothing joins from its next exchange of headers,
   in which `Channel._serve` calls `LookupEngine._serve`.
6. `results.py` expands the rows into each lookup's result.

Backward:
7. Autograd gives each result's gradient to `BackwardPass.record` (`backward.py`).
8. When autograd has ended, each route sums its lookups' gradients, and `BackwardPass.send` sends them to the owners.
   Those of data-parallel tables are averaged instead (`replica_gradients.py`).
9. They wait in `store/unsummed.py` until `optimizer.step`. If there is a row rule for the optimizer, its hook
   (`optim/adapter.py`) updates the used rows (`optim/row_updates.py`). Otherwise the optimizer steps every row.
"""
