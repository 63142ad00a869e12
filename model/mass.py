"""MASS: BART's encoder-decoder, with a language embedding on each side.

Shapes: B rows, K encoder slots, L decoder slots, H hidden size.
"""

from torch import Tensor
from torch.distributed import ProcessGroup

from data_tools.batch import Batch
from model.base import Losses, Model, select_slots
from model.config import ModelConfig
from model.layers import Stack
from model.masks import attention_mask


class Mass(Model):
    def __init__(self, config: ModelConfig, group: ProcessGroup) -> None:
        super().__init__(config, group)
        self.encoder = Stack(config, group, config.layers)
        self.decoder = Stack(config, group, config.decoder_layers, cross_attention=True)

    def forward(self, batch: Batch[Tensor]) -> Losses:
        target_losses = self.head(self.target_features(batch), batch.targets.labels)
        return Losses(target_losses, target_losses.new_zeros(batch.sentence_pairs.labels.shape))

    def target_features(self, batch: Batch[Tensor]) -> Tensor:
        assert batch.decoder is not None and batch.source_start is not None and batch.source_end is not None
        source_BKH = self.encoder(self.tokens(batch.encoder.tokens), stream=batch.encoder)
        hidden_BLH = self.decoder(
            self.tokens(batch.decoder.tokens),
            stream=batch.decoder,
            source_BKH=source_BKH,
            source_mask_B1LK=attention_mask(
                batch.source_start, batch.source_end, source_BKH.shape[1], source_BKH.dtype
            ),
        )
        return select_slots(hidden_BLH, batch.targets.slots)
