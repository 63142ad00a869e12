# The paper's 6 + 6 layers, and the decoder input of its figure.
extends: mass-large
model:
  layers: 6
  decoder_layers: 6
  unigram_bias: false
objective:
  first_decoder_input: mask
