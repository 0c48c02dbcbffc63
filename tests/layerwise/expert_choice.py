"""Remote code for a Llama whose experts are modules of their own, and each pick a fixed number of tokens."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class ChoiceConfig(LlamaConfig):
    model_type = "expert_choice"


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, 2, bias=False)
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(2))

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        total = torch.zeros_like(x)
        for scores, expert in zip(self.gate(x).softmax(-1).T, self.experts, strict=True):
            weights, rows = scores.topk(-(-len(x) * 3 // 4))
            total.index_add_(0, rows, expert(x[rows]) * weights[:, None])
        return total.view_as(hidden)


class ChoiceForCausalLM(LlamaForCausalLM):
    config_class = ChoiceConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Block(config)
