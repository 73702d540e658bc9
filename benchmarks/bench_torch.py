"""PyTorch models: a training step beside eager PyTorch's, and a report beside a JAX twin's."""

import copy
import time

import torch

import ipusim
import ipusim.torch
from benchmarks.harness import compare, show
from benchmarks.models import Bert, in_torch
from ipusim import poptorch


def training_step(name, model, batch, limit):
    eager = copy.deepcopy(model)
    own, peer = (torch.optim.AdamW(each.parameters(), 1e-4) for each in (model, eager))
    compiled = poptorch.trainingModel(model, optimizer=own)

    def eager_step():
        peer.zero_grad()
        eager(*batch).backward()
        peer.step()

    compare(f"{name}: training step", lambda: compiled(*batch), "PyTorch", eager_step, limit)


def twins(name, options, size):
    bert, start = Bert(), time.process_time()
    with torch.device("meta"):
        model = in_torch.Bert(bert).half()
        batch = model.batch(size)
    optimizer = poptorch.optim.AdamW(model.parameters(), 1e-4)
    ours = ipusim.torch.report(model, *batch, optimizer=optimizer, options=options)
    show(f"BERT-Large, {name}: report from the meta device", time.process_time() - start, 30, "s")
    trainer = ipusim.Trainer(bert.loss, ipusim.optimizers.AdamW(1e-4), options=options)
    twin = trainer.report(bert.params(), bert.batch(size))
    detail = f"{ours.verdict}; in JAX, {twin.verdict}"
    show(
        "  its cycles differ from JAX's by",
        abs(ours.cycles / twin.cycles - 1) * 100,
        15,
        "%",
        detail,
    )
    assert ours.verdict == twin.verdict


def main():
    small = in_torch.Bert(Bert(depth=4, width=256, heads=4, vocabulary=1000))
    training_step("Transformer", small, small.batch(8), 1.0)
    resnet = in_torch.ResNet20()
    training_step("ResNet-20", resnet, resnet.batch(32), 1.3)
    twins("one IPU", ipusim.Options(), 2)
    pipelined = ipusim.Options(
        ipus_per_replica=16, pipeline=True, accumulation=32, recompute="pipeline"
    )
    twins("16 pipelined IPUs", pipelined, 64)


if __name__ == "__main__":
    main()
