"""What a model touches: sharded modules, pending results, guarded weights and deferred initial values."""
