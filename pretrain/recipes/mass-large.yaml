model:
  architecture: mass
  layers: 12
  decoder_layers: 12
  hidden_size: 1024
  heads: 16
  ffn_size: 4096
  unigram_bias: true
data:
  sequence_length: 512
  batch_rows: 256
optimizer:
  lr: 1.0e-4
  betas: [0.9, 0.98]
schedule:
  kind: inverse_sqrt
  warmup_share: 0.01
train:
  steps: 400_000 # so the warm-up is the paper's 4,000 steps
parallel:
  micro_batch_rows: 64
