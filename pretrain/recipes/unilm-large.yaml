# The paper's model, with a learning rate for training from scratch.
model:
  architecture: unilm
  layers: 24
  hidden_size: 1024
  heads: 16
  ffn_size: 4096
data:
  sequence_length: 512
  batch_rows: 256
optimizer:
  lr: 1.0e-4
schedule:
  kind: linear
  warmup_share: 0.05
train:
  steps: 1_000_000
parallel:
  micro_batch_rows: 64
