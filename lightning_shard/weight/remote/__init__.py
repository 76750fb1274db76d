"""Computing with whole tables where their shards are: expressions, and the requests that evaluate and write them.

nodes.py          expressions, whose leaves are a table's weight, gradient or state
requests.py       what a rank can ask: fetch rows, gather, reduce, store. Also writes.py and gradients.py
service.py        asks the other ranks, and serves what they ask
ordering.py       which request runs next, when ranks ask for different ones
tiles.py          evaluates an expression on all ranks, a few megabytes at a time
arrays.py         this rank's part of each leaf
materializing.py  stores derived tensors before their table is written
watching.py       detects writes that would not reach their table
"""
