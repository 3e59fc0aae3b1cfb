"""The MTP head in PyTorch, and its file. docs/speculation.md gives the arithmetic and the format."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

RIDGE = 1e-3


class Head(nn.Module):
    """Its layer and norms are the trunk's own classes, so that it follows whatever options the model has."""

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        config = copy.deepcopy(trunk.config)
        config.layer_types, config.sliding_window = ["full_attention"] * config.num_hidden_layers, None
        hidden = config.hidden_size

        def norm() -> Any:
            return type(trunk.norm)(hidden, eps=config.rms_norm_eps)

        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norm(), norm(), norm()
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = nn.ModuleList([type(trunk.layers[0])(config, 0)])
        self.rotary = copy.deepcopy(trunk.rotary_emb)
        # The trunk's states are far from round, which slows learning. `fc` sees them whitened until it is saved.
        self.whitening: Tensor
        self.register_buffer("whitening", torch.eye(2 * hidden))

    def inputs(self, embedded: Tensor, states: Tensor) -> Tensor:
        return torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], -1)

    def forward(self, embedded: Tensor, states: Tensor) -> Tensor:
        """Row i pairs the embedding of token i + 1 with state i, and guesses state i + 1."""
        rows = nn.functional.linear(self.inputs(embedded, states), self.fc.weight @ self.whitening).float()
        positions = torch.arange(rows.shape[1], device=rows.device)[None]
        guess: Tensor = self.norm(self.layers[0](rows, position_embeddings=self.rotary(rows, positions)))
        return guess

    @torch.no_grad()
    def start(self, embedded: Tensor, states: Tensor, next_states: Tensor, earlier: Path | None) -> None:
        """Starts from an `earlier` head, or else from the best linear guess with a layer that adds next to nothing."""
        if earlier:
            tensors = {name.removeprefix("mtp."): tensor for name, tensor in load_file(earlier).items()}
            del tensors["draft_vocab"]
            self.load_state_dict({**tensors, "whitening": self.whitening})
        inputs = self.inputs(embedded, states).double()
        spreads, axes = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
        self.whitening.copy_(axes * (spreads + RIDGE * spreads.mean()).rsqrt() @ axes.T)
        if earlier:
            self.fc.weight.copy_(self.fc.weight.double() @ self.whitening.double().inverse())
            return
        size = next_states.square().mean().sqrt()
        self.fc.weight.copy_((next_states.double() / size).T @ inputs @ self.whitening.double() / len(inputs))
        # Some families multiply by the norm's weight, and some by one more than it.
        self.norm.weight += size - 1
        for name, weight in self.layers.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight *= 0.01

    def save(self, path: Path, draft_vocab: Tensor, base_model: str) -> None:
        weights = {**dict(self.named_parameters()), "fc.weight": self.fc.weight @ self.whitening}
        tensors = {f"mtp.{name}": weight.detach().half().cpu().contiguous() for name, weight in weights.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ArithmeticError("training diverged; start again with a lower --learning-rate")
        tensors["mtp.draft_vocab"] = draft_vocab.int().cpu()
        save_file(tensors, path, {"format": "baton-mtp", "version": "1", "base_model": base_model})
