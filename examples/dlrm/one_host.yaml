# One host with 8 GPUs, and 16 GiB of tables. Untried: this file is checked only by parsing and planning it.
seed_everything: 0
model:
  width: 128
data:
  batch_size: 2048
  workers: 4
trainer:
  accelerator: cuda
  devices: 8
  precision: bf16-mixed
  max_epochs: 1
  strategy:
    class_path: lightning_shard.ShardedEmbeddingStrategy
    init_args:
      batch_size: 2048
  callbacks:
    - class_path: lightning_shard.Rebalance
      init_args:
        every_n_steps: 500
