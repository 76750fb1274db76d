- name: user
  rows: 20_000_000
  cols: 64
  sharding: row_wise
- name: item
  rows: 5e6
  cols: 128
  sharding: column-wise
  ranks: [2, 0]
- name: history
  rows: 8000000
  cols: 64
  pooled: true
  ids_per_sample: 20
  storage: disk
  max_l1_cache_size: 256
- {name: country, rows: 250, cols: 16, dtype: bfloat16, sharding: data_parallel}
