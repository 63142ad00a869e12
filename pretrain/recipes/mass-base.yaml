extends: mass-large
model:
  layers: 6
  decoder_layers: 6
  hidden_size: 768
  heads: 12
  ffn_size: 3072
optimizer:
  lr: 5.0e-4
