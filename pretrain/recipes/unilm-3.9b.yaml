extends: unilm-1.3b
model:
  layers: 48
  hidden_size: 2560
  heads: 40
  ffn_size: 10240
train:
  activation_checkpointing: true
parallel:
  micro_batch_rows: 8
