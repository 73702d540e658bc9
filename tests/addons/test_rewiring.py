"""The private bindings, used as libraries use them to move ops and to thread tensors."""

import numpy as np
import pytest

from ipusim import popart, popxl
from ipusim.popart._internal import ir as internal
from ipusim.popxl import ops
from ipusim.popxl.context import _execution_context
from tests.popxl.running import evaluate, session, stored

WHOLE = [internal.view.Region.getFull(())]


def moved(source, destination):
    """Move every op. Returns the source's tensor for each input that the destination gained."""
    inner, outer = {}, {}
    for op in source._pb_graph.getOpSchedule():
        clone = op.cloneIntoGraph(destination._pb_graph)
        for index, x in op.getInputIndexMap().items():
            if x not in inner:
                t = popxl.Tensor._from_pb_tensor(x)
                with destination:
                    inner[x] = popxl.graph_input(**t.spec, name=t.name, by_ref=True)
                outer[inner[x]] = t
            clone.connectInTensor(index, inner[x].id)
        for index, y in op.getOutputIndexMap().items():
            clone.createAndConnectOutTensor(index, destination._create_tensor_id("moved"))
            inner[y] = clone.outTensor(index)
        clone.setup()
        op.disconnectAllInputs()
        op.disconnectAllOutputs()
        source._pb_graph.eraseOp(op.id)
    return outer


def test_moved_ops_keep_their_order_their_writes_and_their_loops():
    ir = popxl.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph, popxl.in_sequence():
        total, rows = popxl.variable(1.0), popxl.h2d_stream((), popxl.float32)
        before = stored(total)
        doubling = ir.create_graph(lambda x: x * 2, total)
        total += ops.repeat(doubling, 2, ops.host_load(rows))[0]
        body = ir.create_empty_graph()
        ops.repeat(body, 3, inputs_dict=moved(ir.main_graph, body))
    assert [op.opType() for op in ir.main_graph._pb_graph.getOps()] == ["Loop"]
    with session(ir) as running:
        assert running.run({rows: np.float32([1, 2, 3])})[before].tolist() == [1, 5, 13]
    assert running.get_tensor_data(total) == 25


def test_a_result_that_was_moved_away_is_named_when_it_is_read():
    ir = popxl.Ir()
    with ir.main_graph:
        lost = popxl.variable(1.0) + 1
        moved(ir.main_graph, ir.create_empty_graph())
        stored(lost)
    with pytest.raises(popart.popart_exception, match=r"add_out.*moved"):
        session(ir)


def test_a_loop_gains_an_input_that_it_writes_and_feeds_back_another_output():
    def build():
        body = popxl.gir().create_graph(lambda x: x, start := popxl.variable(1.0))
        site = ops.repeat_with_info(body, 3, start)
        loop, wrapper = site._op, site.called_graph
        (call,) = wrapper._pb_graph.getOps()
        trips, step = popxl.variable(0.0), start + 1  # made after the loop that comes to read it
        for x in (trips, step):
            index, id = loop.getNumExplicitInputs(), wrapper._create_tensor_id("threaded")
            loop.addLoopInput(index, x.id, id, False)
            call.connectInTensor(index - 2, id)
            loop.addModified(index, WHOLE)
            call.addModified(index - 2, WHOLE)
        with body:
            count, factor = (popxl.graph_input((), popxl.float32) for _ in "ab")
            count += 1
            body._pb_graph.markAsOutput((body.inputs[0] * factor).id)
        call.createAndConnectOutTensor(1, id := wrapper._create_tensor_id("fed"))
        loop.addLoopOutput(0, loop.outId(0), id, True)
        return site.outputs[0], trips

    ir = popxl.Ir()
    with ir.main_graph:
        result, trips = build()
        stream = stored(result)
    with session(ir) as running:
        assert running.run()[stream] == 8
    assert running.get_tensor_data(trips) == 3


def test_outputs_keep_their_positions_while_they_are_removed():
    spec = popxl.TensorSpec((), popxl.float32)
    graph = popxl.Ir().create_graph(lambda x: (x + 1, x + 2, x + 3), spec)
    first = graph.outputs[0]
    graph._pb_graph.removeOutput(1)
    graph._pb_graph.removeOutput(2)
    assert graph.outputs == (first,)


def test_a_hand_written_gradient_serves_a_caller_and_is_never_skipped():
    def build():
        ir, x = popxl.gir(), popxl.variable(3.0)
        inner = ir.create_graph(lambda x: x * x, x)
        inner._pb_graph.setCanBeRecursivelyAutodiffed(False)
        outer = ir.create_graph(lambda x: ops.call(inner, x), x)
        with pytest.raises(popart.popart_exception, match="hand-written"):
            popxl.transforms.autodiff(outer)
        rule = ir.create_graph(lambda dy: dy * 7, x)
        ends = [
            [internal.ExpectedConnection(t.id, internal.ExpectedConnectionType.FwdGrad)]
            for t in (*inner.outputs, *inner.inputs)
        ]
        described = internal.BwdGraphInfo(rule._pb_graph.id, *ends)
        info = popxl.transforms.GradGraphInfo._from_pb(ir._pb_ir, inner._pb_graph, described)
        whole = popxl.transforms.autodiff(outer, called_graphs_grad_info={inner: info})
        return ops.call(whole.graph, 1.0)[0]

    assert evaluate(build) == 7


def test_ops_have_classes_and_take_a_proportion_afterwards():
    def peak(proportion):
        ir = popxl.Ir()
        with ir.main_graph:
            x = ops.host_load(popxl.h2d_stream((2048, 2048), popxl.float16))
            stored(x @ x - x)
        found = ir._pb_ir.getAllGraphs()[0].getOps()
        for kind in (internal.op.exchange.HostLoadOp, internal.op.MatMulOp, internal.op.SubtractOp):
            assert sum(isinstance(op, kind) for op in found) == 1
        (planned,) = (op for op in found if hasattr(op, "setAvailableMemoryProportion"))
        planned.setAvailableMemoryProportion(proportion)
        return session(ir).report().peak_tile_bytes

    assert peak(0.03) < peak(0.9)


def test_a_variable_that_moves_with_the_weights_lasts_between_runs():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((2,), popxl.uint32)
        variable = popxl.remote_variable(np.uint32([1, 2]), buffer)
        with _execution_context(internal.ExecutionContext.WeightsFromHostFragment):
            seed = ops.remote_load(buffer, 0)
            with pytest.raises(NotImplementedError, match="WeightsFromHostFragment"):
                seed + 1
        with _execution_context(internal.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 0, seed)
        seed += 1
    with session(ir) as running:
        running._pb_session.writeWeights(popart.PyWeightsIO({variable.id: np.uint32([10, 20])}))
        running._pb_session.weightsFromHost()
        running.run(), running.run()
    assert running.get_tensor_data(variable).tolist() == [12, 22]
    assert running._full_input_shape((5,)) == (5,)
