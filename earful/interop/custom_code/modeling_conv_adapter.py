"""A CTC model with a few convolutions between its encoder and its head. It is for inference only."""

from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

KERNEL = 5


class ConvAdapterConfig(transformers.Wav2Vec2BertConfig):
    # A type of its own keeps transformers from loading the model without the adapter.
    model_type = f"{transformers.Wav2Vec2BertConfig.model_type}-conv-adapter"


class ConvAdapter(nn.Module):
    def __init__(self, input_dim: int, width: int, depth: int) -> None:
        super().__init__()
        self.projection = nn.Linear(input_dim, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.convs = nn.ModuleList(nn.Conv1d(width, width, KERNEL, padding="same") for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """`x` is (batch, time, channels). `valid` is (batch, time, 1), and 0 where padded."""
        count = valid.sum(1, keepdim=True)
        centred = valid * (x.float() - (valid * x.float()).sum(1, keepdim=True) / count)
        standardised = centred * (centred.square().sum(1, keepdim=True) / count + 1e-5).rsqrt()
        x = self.projection(standardised.to(x.dtype))
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = x + F.gelu(conv((valid * norm(x)).mT).mT)
        return self.norm(x)


class ConvAdapterForCTC(transformers.Wav2Vec2BertForCTC):
    config_class = ConvAdapterConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.conv_adapter_dim
        self.base_model.conv_adapter = ConvAdapter(config.hidden_size, width, config.conv_adapter_layers)
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def forward(self, input_features: Tensor, attention_mask: Tensor | None = None) -> Any:
        hidden = self.base_model(input_features, attention_mask=attention_mask).last_hidden_state
        if attention_mask is None:
            valid = hidden.new_ones(hidden.shape[:2]).bool()
        else:
            valid = self._get_feature_vector_attention_mask(hidden.size(1), attention_mask)
        return CausalLMOutput(logits=self.lm_head(self.base_model.conv_adapter(hidden, valid[..., None])))
