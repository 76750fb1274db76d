"""Computing with whole tables where their shards are: expressions, and the requests that evaluate and write them."""
