# Trains on two CPU cores.
extends: unilm-tiny
model:
  architecture: mass
  decoder_layers: 2
  unigram_bias: true
data:
  batch_rows: 16
