"""`KeyedEmbedding` and `KeyedEmbeddingBag`: the plain modules, and what they become under the strategy."""
