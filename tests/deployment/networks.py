"""Networks with their inputs, and whether their draws can go side by side."""

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from models import CifarResNet, mlp
from pyro_empatch import EnsemblePatchGuide, lift


class Encoder(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.first = nn.Linear(4, 8), batch_first
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        h = self.embed(x)
        h = self.layer(h) if self.first else self.layer(h.transpose(0, 1)).transpose(0, 1)
        return self.head(h.mean(1))


class Around(nn.Module):
    """A dense network, with ``middle`` deciding how its hidden layer is called."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.hidden, self.middle = nn.Linear(4, 8), nn.Linear(8, 8), middle
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.norm(self.middle(self.hidden, self.first(x))).tanh())


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, intermediate_size=16, num_labels=3, **sizes)
    return transformers.BertForSequenceClassification(config)


def tokens(rows):
    mask = torch.arange(7) < torch.randint(2, 8, (rows, 1))
    return {"input_ids": torch.randint(20, (rows, 7)), "attention_mask": mask.long()}


def shaped(*shape):
    return lambda rows: torch.randn(rows, *shape)


def convolutional():
    return nn.Sequential(
        nn.Conv1d(4, 6, 3), nn.GroupNorm(2, 6), nn.Conv1d(6, 6, 1), nn.Conv1d(6, 3, 3, padding=1)
    )


TOGETHER = {
    "mlp": (lambda: mlp(4, 8, 8, 3, input_gain=True), shaped(4)),
    "mlp with norms": (lambda: mlp(4, 8, 8, 3, batch_norm=True, dropout=0.3), shaped(4)),
    "mlp on images": (lambda: mlp(4, 8, 3), shaped(2, 2)),
    "resnet": (lambda: CifarResNet(8, 3), shaped(3, 8, 8)),
    "segmenter": (convolutional, shaped(4, 9)),
    "encoder": (Encoder, shaped(6, 4)),
    "bert": (bert, tokens),
}
IN_TURN = {
    "functional": (
        lambda: Around(lambda f, h: nn.functional.linear(h, f.weight, f.bias)),
        shaped(4),
    ),
    "called and read": (lambda: Around(lambda f, h: f(h) @ f.weight), shaped(4)),
    "sequence first": (lambda: Encoder(batch_first=False), shaped(6, 4)),
    "transposed weight": (lambda: Around(lambda f, h: h @ f.weight.T), shaped(4)),
    "mixing rows": (lambda: Around(lambda f, h: f(h).cumsum(0)), shaped(4)),
    "checkpointed": (lambda: Around(lambda f, h: checkpoint(f, h, use_reentrant=False)), shaped(4)),
}
NETWORKS = TOGETHER | IN_TURN


def pair(net, likelihood="categorical", sites="patch", **options):
    """Every site's components differ, and nothing is at its neutral value."""
    for name, buffer in net.named_buffers():
        if "running" in name:
            buffer.uniform_(*((-0.5, 0.5) if "mean" in name else (0.5, 1.5)))
    model = lift(net, likelihood, num_data=100, sites=sites)
    guide = EnsemblePatchGuide(model, **options)
    for means in guide.parameters():
        means.data += 0.2 * torch.randn_like(means)
    for head in model.likelihood.heads().values():
        head.temperature.fill_(1.7)
    return model, guide
