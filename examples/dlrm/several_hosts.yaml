# Four hosts with 8 GPUs each, and 97 GiB of tables. Untried: this file is checked only by parsing and planning it.
# docs/hosts.md shows how to launch it.
seed_everything: 0
model:
  width: 128
  rows: [
    40000000, 40000, 20000, 8000, 20000, 1000, 8000, 2000, 1000, 40000000, 3000000, 400000, 1000,
    3000, 12000, 1000, 1000, 1000, 1000, 40000000, 40000000, 40000000, 600000, 13000, 1000, 1000,
  ]
data:
  batch_size: 2048
  workers: 4
trainer:
  accelerator: cuda
  devices: 8
  num_nodes: 4
  precision: bf16-mixed
  max_epochs: 1
  default_root_dir: runs/dlrm  # must be on a file system that all hosts share
  strategy:
    class_path: lightning_shard.ShardedEmbeddingStrategy
    init_args:
      batch_size: 2048
      wire_dtype: bf16
      timeout: "0:10:00"
      tables:
        tables.0: {sharding: table_row_wise}  # over the ranks of one host
  callbacks:
    - class_path: lightning_shard.Rebalance
      init_args:
        every_n_steps: 500
    - class_path: ModelCheckpoint
      init_args:
        every_n_train_steps: 5000
