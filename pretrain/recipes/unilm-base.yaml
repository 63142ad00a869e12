extends: unilm-large
model:
  layers: 12
  hidden_size: 768
  heads: 12
  ffn_size: 3072
optimizer:
  lr: 2.0e-4
