"""FSDP2 for the dense part. A *block* is a module under `fully_shard`, whoever called it.

The blocks' parameters are DTensors. Tables stay the package's own, also inside a block, and DDP keeps all that is left.
"""
