extends: mass-large
model:
  hidden_size: 2048
  heads: 32
  ffn_size: 8192
  norm: pre
data:
  batch_rows: 1024
parallel:
  micro_batch_rows: 16
