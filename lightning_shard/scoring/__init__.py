"""Products of queries with a whole table, which stay lazy until a loss or a ranking consumes them.

    handlers.py     `q @ weight.T` and its other spellings return a `Scores` tensor
    tensor.py       `Scores` holds a `Formula` around a `Product`, and no values. `operations.py` lists what it can do:
    views.py, arithmetic.py, masking.py     give a new formula
    consumers.py    gives a few numbers a query, through `losses.py`, `reductions.py` and `logsumexp.py`
    requests.py     runs those on the ranks that hold the rows, a tile at a time (`tiles.py`)
    functions.py    the public `cross_entropy` and `top_k`, which build a `Product` directly

In the shapes in comments, `...` stands for the queries' leading dimensions, and `queries` for those flattened into one.
"""
