"""The output layer, tied to the token embedding and split like it, and its loss.

Shapes: T targets, H hidden size, V this rank's share of the vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from data_tools.batch import NO_LABEL
from model.parallel import TokenEmbedding, mark_sharded, max_over_ranks, share_with_ranks, sum_over_ranks


class Head(nn.Module):
    def __init__(self, tokens: TokenEmbedding, vocab_size: int) -> None:
        super().__init__()
        self.group: ProcessGroup = tokens.tp_group
        self.first_token: int = tokens.vocab_start_index
        self.real_rows = vocab_size - self.first_token
        self.weight: nn.Parameter = tokens.weight
        self.bias = nn.Parameter(torch.empty(tokens.num_embeddings_per_partition))
        mark_sharded(self.bias, 0)

    def forward(self, hidden_TH: Tensor, labels_T: Tensor | None = None) -> Tensor:
        """Each target's loss or, without labels, the logits."""
        return self.logits(hidden_TH) if labels_T is None else self.compute(hidden_TH, labels_T)

    def logits(self, hidden_TH: Tensor) -> Tensor:
        is_padding_V = torch.arange(len(self.bias), device=hidden_TH.device) >= self.real_rows
        bias_V = self.bias.masked_fill(is_padding_V, float("-inf"))
        return F.linear(share_with_ranks(hidden_TH, self.group), self.weight, bias_V)

    def compute(self, hidden_TH: Tensor, labels_T: Tensor) -> Tensor:
        return cross_entropy(self.logits(hidden_TH).float(), labels_T, self.first_token, self.group)


def cross_entropy(logits_TV: Tensor, labels_T: Tensor, first_token: int, group: ProcessGroup) -> Tensor:
    """Over a vocabulary split among `group`, and 0 where there is no label. Megatron's has no such label."""
    if group.size() == 1:
        return F.cross_entropy(logits_TV, labels_T, ignore_index=NO_LABEL, reduction="none")
    logits_TV = logits_TV - max_over_ranks(logits_TV.detach().amax(-1, keepdim=True), group)
    columns_T = labels_T - first_token
    is_mine_T = (columns_T >= 0) & (columns_T < logits_TV.shape[1])
    label_logit_T = logits_TV.gather(1, (columns_T * is_mine_T)[:, None])[:, 0].where(is_mine_T, 0)
    partition_T, label_logit_T = sum_over_ranks(torch.stack([logits_TV.exp().sum(-1), label_logit_T]), group)
    return (partition_T.log() - label_logit_T).where(labels_T != NO_LABEL, 0)
