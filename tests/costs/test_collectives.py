from jax import ShapeDtypeStruct as Shaped

import ipusim
from ipusim.optimizers import SGD


def update_seconds(replicas, ipus=1):
    def loss(weights, x):
        for number, w in enumerate(weights):
            with ipusim.stage(number * ipus // len(weights)):
                x = x @ w
        return x.sum()

    options = ipusim.Options(replicas=replicas, ipus_per_replica=ipus, merge_collectives=True)
    weights, x = [Shaped((2048, 2048), "float16")] * 4, Shaped((replicas, 2048), "float16")
    report = ipusim.Trainer(loss, SGD(0.1), target="bow", options=options).report(weights, x)
    return report.cycles_by("op")["all_reduce"] / report.target.clock_hz


def test_a_ring_slows_where_it_leaves_the_rack():
    small, rack, two, four = map(update_seconds, (16, 64, 128, 256))
    assert small < rack < 1.5 * small
    assert two > 1.8 * rack
    assert four > 1.4 * two


def test_splitting_a_replica_over_ipus_does_not_speed_its_collectives():
    assert update_seconds(8, ipus=4) >= update_seconds(8)
