extends: unilm-large
model:
  hidden_size: 2048
  heads: 32
  ffn_size: 8192
  norm: pre
data:
  batch_rows: 1024
optimizer:
  betas: [0.9, 0.98]
schedule:
  warmup_share: 0.01
train:
  steps: 500_000
parallel:
  micro_batch_rows: 16
