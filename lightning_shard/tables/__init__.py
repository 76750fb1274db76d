"""Sharded tables at run time: the modules, their lookups, the rounds that answer them and the storage behind them."""
