"""Published models as ONNX files, with inputs for them. They are downloaded by name."""

import warnings
from pathlib import Path

import numpy as np

EXPORTED = ("resnet-50", "vit", "distilgpt2", "whisper-encoder")


def minilm():
    """Xenova's export as published, and 8 sequences of up to 128 tokens."""
    from huggingface_hub import hf_hub_download

    rng = np.random.default_rng(0)
    mask = (np.arange(128) < rng.integers(16, 129, (8, 1))).astype(np.int64)
    inputs = {
        "input_ids": rng.integers(1000, 30000, (8, 128)) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), inputs


def fused_minilm(folder):
    """MiniLM after ONNX Runtime's optimizer for transformers."""
    from onnxruntime.transformers import optimizer

    source, inputs = minilm()
    path = Path(folder) / "fused-minilm.onnx"
    fused = optimizer.optimize_model(str(source), "bert", num_heads=12, hidden_size=384)
    fused.save_model_to_file(str(path))
    return path, inputs


def export(name, folder, *, batch=1, dynamo=False):
    """Exports one of `EXPORTED` with PyTorch's dynamo or TorchScript exporter."""
    import torch

    network, inputs, output, settings = _pretrained(name, batch)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            return self.network(**dict(zip(inputs, tensors, strict=True)), **settings)[output]

    path = Path(folder) / f"{name}.onnx"
    example = tuple(map(torch.from_numpy, inputs.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            FirstOutput().eval(),
            example,
            path,
            input_names=list(inputs),
            dynamo=dynamo,
            verbose=False,
        )
    return path, inputs


def _pretrained(name, batch):
    import transformers

    def load(kind, repository):
        return getattr(transformers, kind).from_pretrained(repository, use_kernels=False)

    rng = np.random.default_rng(0)
    pixels = {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    if name == "resnet-50":
        return load("ResNetForImageClassification", "microsoft/resnet-50"), pixels, "logits", {}
    if name == "vit":
        network = load("ViTForImageClassification", "google/vit-base-patch16-224")
        return network, pixels, "logits", {}
    if name == "distilgpt2":
        mask = np.ones((batch, 32), np.int64)
        mask[-1, 24:] = 0
        tokens = {"input_ids": rng.integers(0, 50000, (batch, 32)), "attention_mask": mask}
        network = load("GPT2LMHeadModel", "distilbert/distilgpt2")
        return network, tokens, "logits", {"use_cache": False}
    features = {"input_features": rng.standard_normal((batch, 80, 3000), np.float32)}
    return load("WhisperModel", "openai/whisper-tiny").encoder, features, "last_hidden_state", {}
