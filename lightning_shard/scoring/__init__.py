"""Products of queries with a whole table, which stay lazy until a loss or a ranking consumes them."""
