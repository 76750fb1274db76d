# Two CPU ranks and small tables.
seed_everything: 0
model:
  width: 16
  max_rows: 100000
  bottom: [64]
  top: [128]
  learning_rate: 0.03
data:
  batch_size: 512
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 1
  enable_model_summary: false
  strategy:
    class_path: lightning_shard.ShardedEmbeddingStrategy
    init_args:
      batch_size: 512
      tables:
        tables.2: {sharding: row_wise}  # the planner places the other 25
