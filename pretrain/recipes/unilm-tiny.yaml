# Trains on two CPU cores.
model:
  architecture: unilm
  layers: 2
  hidden_size: 128
  heads: 4
  ffn_size: 256
  max_positions: 128
  dropout: 0.0
data:
  sequence_length: 64
  batch_rows: 32
optimizer:
  lr: 2.0e-3
  betas: [0.9, 0.98]
schedule:
  kind: wsd
  warmup_share: 0.05
  decay_share: 0.3
train:
  steps: 1000
  log_every: 1
parallel:
  micro_batch_rows: 64
validation:
  every_steps: 250
  rows: 256
checkpoint:
  every_steps: 250
