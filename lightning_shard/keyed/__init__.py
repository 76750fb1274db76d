"""Tables that are looked up by any 64-bit key: their modules, buckets, and the admission of new keys."""
