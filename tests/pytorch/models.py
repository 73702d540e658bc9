"""Small models, each of which returns its loss, and a batch for each."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x, wanted=None):
        y = self.second(self.first(x).tanh())
        return y if wanted is None else F.mse_loss(y, wanted)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.path = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        is_same = (inputs, stride) == (outputs, 1)
        self.skip = nn.Identity() if is_same else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        y = self.path(x)
        y += self.skip(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self, widths=(4, 8)):
        super().__init__()
        first = widths[0]
        self.stem = nn.Sequential(nn.Conv2d(3, first, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        pairs = zip((first, *widths), widths, strict=False)
        self.layers = nn.Sequential(*(Residual(a, b, 1 + (a != b)) for a, b in pairs))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 5))

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.layers(self.stem(x))), labels)

    def batch(self, rows, side=8):
        return torch.randn(rows, 3, side, side), torch.randint(5, (rows,))

    def second_stage(self):
        return self.layers[1]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 3, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, words, labels):
        logits = self.head(self.lstm(self.words(words))[0])
        return F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=3)

    def batch(self, rows):
        return torch.randint(11, (rows, 5)), torch.randint(11, (rows, 5))

    def second_stage(self):
        return self.head


class Passing(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.message, self.reduce = nn.Linear(8, 4), reduce

    def forward(self, x, sources, targets):
        messages = self.message(torch.cat([x[sources], x.index_select(0, targets)], 1)).relu()
        index = targets[:, None].expand_as(messages)
        gathered = x.new_zeros(x.shape).scatter_reduce(
            0, index, messages, self.reduce, include_self=False
        )
        return x.index_add(0, sources, messages, alpha=0.1) + gathered


class GraphNetwork(nn.Module):
    """Each row of a batch is a graph of six nodes and nine edges."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(map(Passing, ("mean", "amax", "sum")))

    def forward(self, nodes, edges, wanted):
        x = nodes.flatten(0, 1)
        ends = (edges + 6 * torch.arange(len(edges))[:, None, None]).flatten(0, 1)
        for layer in self.layers:
            x = layer(x, *ends.unbind(1))
        return F.mse_loss(x.view(len(nodes), -1).mean(1), wanted)

    def batch(self, rows):
        return torch.randn(rows, 6, 4), torch.randint(6, (rows, 9, 2)), torch.randn(rows)

    def second_stage(self):
        return self.layers[1]


class Encoder(nn.Module):
    def __init__(self, width=8, heads=2, depth=2, vocabulary=13):
        super().__init__()
        self.words, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, words):
        logits = self.head(self.encoder(self.words(words), src_key_padding_mask=words == 1))
        return F.cross_entropy(logits.flatten(0, 1), words.flatten())

    def batch(self, rows, length=6):
        return (torch.randint(self.head.out_features, (rows, length)),)

    def second_stage(self):
        return self.encoder.layers[1]


class Pretrained(nn.Module):
    """A language model of Hugging Face's, with random weights."""

    def __init__(self, name):
        import transformers

        super().__init__()
        sizes = {
            "vocab_size": 30,
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        kind, config, self._layers = {
            "bert": (
                transformers.BertForMaskedLM,
                transformers.BertConfig(
                    **sizes,
                    intermediate_size=32,
                    hidden_dropout_prob=0,
                    attention_probs_dropout_prob=0,
                ),
                "bert.encoder.layer.1",
            ),
            "gpt2": (
                transformers.GPT2LMHeadModel,
                transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
                "transformer.h.1",
            ),
            "llama": (
                transformers.LlamaForCausalLM,
                transformers.LlamaConfig(**sizes, intermediate_size=32, num_key_value_heads=1),
                "model.layers.1",
            ),
        }[name]
        self.model = kind(config)

    def forward(self, words, mask):
        return self.model(words, attention_mask=mask, labels=words).loss

    def batch(self, rows):
        return torch.randint(30, (rows, 7)), (
            torch.arange(7) < torch.randint(4, 8, (rows, 1))
        ).long()

    def second_stage(self):
        return self.model.get_submodule(self._layers)


def eager_step(model, optimizer, batch, micro_batches=1, replicas=1):
    """One update on the mean gradient. The buffers are those that the first replica would keep."""
    optimizer.zero_grad()
    count = micro_batches * replicas
    for number, part in enumerate(zip(*(x.chunk(count) for x in batch), strict=True)):
        kept = copy.deepcopy(dict(model.named_buffers()))
        (model(*part) / count).backward()
        if number % replicas:
            for name, buffer in model.named_buffers():
                buffer.copy_(kept[name])
    optimizer.step()
