"""Batches to losses, on Megatron layers. Knows no DeepSpeed and no trainer."""
