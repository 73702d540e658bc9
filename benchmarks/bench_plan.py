"""How long BERT-Large takes to report on and to plan for, from shapes alone."""

import time

import optax

import ipusim
from benchmarks import harness
from benchmarks.models import Bert


def main():
    model, optimizer = Bert(), optax.lamb(1e-3, eps=1e-4)
    params, batch = model.params(), model.batch(65536)

    trainer, start = ipusim.Trainer(model.loss, optimizer), time.process_time()
    verdict = trainer.report(params, model.batch(2)).verdict
    harness.show("BERT-Large's verdict on one IPU", time.process_time() - start, 2, "s", verdict)

    start = time.process_time()
    options = ipusim.Options(
        replicas=4, ipus_per_replica=4, pipeline=True, accumulation=4096, recompute="pipeline"
    )
    trainer = ipusim.Trainer(model.loss, optimizer, target="bow-pod16", options=options)
    trainer.report(params, batch)
    harness.show("Report on BERT-Large training, pipelined", time.process_time() - start, 10, "s")

    start = time.process_time()
    best = ipusim.plan(model.loss, optimizer, params, batch, target="bow-pod16", progress=False)[0]
    detail = f"{best.report.samples_per_second:,.0f} modelled samples/s with {best.options}"
    harness.show("Plan BERT-Large for a Bow Pod16", time.process_time() - start, 15, "s", detail)

    harness.show("Host memory for both", harness.peak_gigabytes(), 2, "GB")


if __name__ == "__main__":
    main()
