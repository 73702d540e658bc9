"""Small cases of PyTorch's operators, against eager PyTorch: values, types and gradients."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.nn.utils import rnn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import ipusim  # noqa: E402
from ipusim import poptorch  # noqa: E402

SHAPE = (4, 6)
ROWS = (2, 0, 2, 1)


class Cases(torch.nn.Module):
    """Each case has a matrix of its own to train, so that all compile as one program."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.xs = torch.nn.ParameterList(torch.randn(SHAPE) for _ in cases)

    def forward(self, rows):
        results = [case(x * 1, rows) for case, x in zip(self.cases, self.xs, strict=True)]
        results = [list(ys) if isinstance(ys, tuple | list) else [ys] for ys in results]
        return results, total([y for ys in results for y in ys])


def total(results):
    """Each element counts differently, so that a gradient in the wrong place shows."""
    floats = [y.float().flatten() for y in results if y.is_floating_point()]
    loss = sum((y * torch.linspace(1, 2, len(y))).sum() for y in floats)
    return poptorch.identity_loss(loss, "none")


def compare(model, *inputs, names=None):
    """The model returns a list of results for each of `names`, and a loss."""
    wanted, loss = model(*inputs)
    before = [x.detach().clone() for x in model.parameters()]
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    compiled = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    got, _ = compiled(*inputs)
    steps = [old - new.detach() for old, new in zip(before, model.parameters(), strict=True)]
    for kind, ours, theirs in ("values", got, wanted), ("gradients", steps, gradients):
        ours, theirs = (
            dict(zip(names or range(len(xs)), xs, strict=True)) for xs in (ours, theirs)
        )
        torch.testing.assert_close(
            {kind: ours}, {kind: narrowed(theirs)}, rtol=1e-3, atol=1e-4, equal_nan=True
        )


def narrowed(tree):
    return torch.utils._pytree.tree_map(
        lambda x: x.int() if x.dtype == torch.int64 else x.detach(), tree
    )


def check(cases):
    torch.manual_seed(0)
    compare(Cases(list(cases.values())), torch.tensor(ROWS), names=list(cases))


def slice_written(x, _):
    x[1:3, ::2] = x[:2, :3].exp()
    return x


def view_sees_its_base(x, _):
    column = x.t()[2]
    x.mul_(3)
    return column


def siblings(x, _):
    flat, corner = x.view(-1), x[:2, :2]
    flat[1::5] += 2
    corner.diagonal().neg_()
    return x, flat, corner


def permuted(x, _):
    x.view(2, 2, 6).permute(2, 0, -2)[1].fill_(5)
    return x


def layout_in_place(x, _):
    y = x[1:].unsqueeze_(0).transpose_(1, 2)
    y[0, 2] = 7
    return x, y


def einsum_is_a_view(x, _):
    torch.einsum("ii->i", x[:, :4]).zero_()
    return x


def copies_are_copies(x, _):
    for y in x.roll(0), x.flip(()), x.repeat(1, 1), F.pad(x, (0, 0)), x.t().reshape(-1):
        y.zero_()
    return x


def without_grad(x, _):
    with torch.no_grad():
        scale = x.abs().max()
        x[0] *= 2
    return x * scale


def in_inference_mode(x, _):
    with torch.inference_mode():
        shift = x.mean()
    return x + shift


def checkpointed(x, _):
    return checkpoint(lambda y: y.sin() * y, x, use_reentrant=False)


def through_detach(x, _):
    x.detach()[1].add_(1)
    return x * x.detach()


def detached_gains_a_gradient(x, _):
    y = (x * 2).detach()
    y += x.sin()
    y[0] *= 3
    return y


def through_data(x, _):
    x.data.clamp_(-0.5, 0.5)
    return x * x.data


def data_assigned(x, _):
    old = x.data
    x.data = old.sign()
    return x * 2, old


def into_out(x, _):
    out = torch.empty(0)
    torch.add(x.detach(), 1, out=out)
    return out * x


def masked(x, rows):
    x[x < 0] = 0.5
    x[rows == 2] = torch.arange(6.0)
    return x, x[torch.arange(4) > 1], x.masked_select(torch.arange(6) % 2 == 0)


def window_written(x, rows):
    x[rows[0], rows[3] : rows[3] + 2] = x[0, :2] * 2
    return x


def tied(reduce, include_self):
    def case(x, rows):
        src = x + (x.sign() - x).detach()
        index = rows[:, None].expand(SHAPE)
        return src.flip(1).scatter_reduce(0, index, src, reduce, include_self=include_self)

    return case


def bags(mode):
    return lambda x, rows: F.embedding_bag(rows, x, torch.tensor([0, 3, 3]), mode=mode)


def image(x):
    return x.view(1, 2, 3, 4)


WRITES = [slice_written, view_sees_its_base, siblings, permuted, layout_in_place]
WRITES += [einsum_is_a_view, copies_are_copies, into_out, masked]
AUTOGRAD = [without_grad, through_detach, detached_gains_a_gradient, through_data, data_assigned]
AUTOGRAD += [in_inference_mode, checkpointed]
QUICK = {
    "writes": {case.__name__: case for case in WRITES},
    "autograd": {case.__name__: case for case in AUTOGRAD},
    "slices": {
        "row": lambda x, rows: x[rows[0]],
        "from the end": lambda x, rows: x[:, -rows[0]],
        "window": lambda x, rows: x[..., rows[3] * 2 : rows[3] * 2 + 3],
        "written": window_written,
    },
    "ties": {reduce: tied(reduce, False) for reduce in ("amax", "mean")},
}
SLOW = {
    "more ties": {
        f"{reduce}, {include_self}": tied(reduce, include_self)
        for reduce in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (False, True)
    },
    "embeddings": {
        "padding": lambda x, rows: F.embedding(rows, x, padding_idx=2),
        "frequency": lambda x, rows: F.embedding(rows, x, scale_grad_by_freq=True),
        "max_norm": lambda x, rows: F.embedding(rows, x, max_norm=1.0),
        "weighted": lambda x, rows: F.embedding_bag(
            rows.view(2, 2), x, mode="sum", per_sample_weights=x[:2, :2], padding_idx=0
        ),
        **{mode: bags(mode) for mode in ("sum", "mean", "max")},
    },
    "indexing": {
        "gather": lambda x, rows: x.gather(1, rows.view(2, 2)),
        "index_add": lambda x, rows: x.index_add(0, rows, x.cos(), alpha=2),
        "index_fill": lambda x, rows: x.index_fill(1, -rows, 3),
        "accumulate": lambda x, rows: x.index_put((rows, rows), x[0, :4], accumulate=True),
        "put": lambda x, rows: x.put(rows, x[1, :4], accumulate=True),
        "bincount": lambda x, rows: rows.bincount(minlength=5),
        "repeats": lambda x, rows: x.repeat_interleave(rows, 0, output_size=5),
        "constant repeats": lambda x, _: x.repeat_interleave(torch.tensor(ROWS), 0),
        "tensor_split": lambda x, _: x.tensor_split(torch.tensor([1, 3])),
    },
    "arithmetic": {
        "integers": lambda _, rows: (rows / 2, -rows // 2, -rows % 3, rows**2, rows > 0.5),
        "half": lambda x, _: ((x.detach().half() / 1e5).half() * 1e5).float().round(),
        "kinks": lambda x, _: [
            f(x - x.detach()) for f in (torch.abs, F.relu, F.hardtanh, torch.norm)
        ],
        "addbmm": lambda x, _: x[:2, :2].addbmm(x.view(3, 2, 4), x.view(3, 4, 2), beta=2, alpha=3),
        "statistics": lambda x, _: (x.std(1), x.var(0, correction=0), *x.median(1), *x.max(0)),
        "sorting": lambda x, _: (*x.sort(descending=True), *x.topk(2, 0, largest=False)),
    },
    "from Python": {
        "list": lambda x, _: torch.tensor([[x[0, 0].detach(), 1.0]]) * x[1, :2],
        "list as index": lambda x, rows: x[:, [rows[0], 5]],
        "full": lambda x, rows: torch.full((2,), rows[0]),
        "legacy": lambda x, _: torch.FloatTensor(6).fill_(2) * x,
        "64-bit limit": lambda _, rows: (rows.clamp(max=2**40), rows < 2**40),
        "narrow": lambda x, rows: x.narrow(1, rows[0], 3),
    },
    "running and ranks": {
        "cummax": lambda x, _: (*x.cummax(1), *x.cummin(0)),
        "mode": lambda x, _: x.detach().sign().mode(1).values,
        "nanmedian": lambda x, _: x.masked_fill(x > 1, torch.nan).nanmedian(1),
        "histc": lambda x, _: x.detach().histc(4, -1, 1),
        "masked_scatter": lambda x, _: x.masked_scatter(x > 0, x.cos()),
        "take": lambda x, rows: x.take(-rows),
    },
    "images": {
        "antialias": lambda x, _: F.interpolate(
            image(x), scale_factor=(1.7, 0.6), mode="bicubic", antialias=True
        ),
        "nearest": lambda x, _: F.interpolate(image(x), (6, 5)),
        "grid": lambda x, _: F.grid_sample(
            image(x), x.view(1, 3, 4, 2), padding_mode="reflection", align_corners=False
        ),
        "adaptive": lambda x, _: F.adaptive_max_pool2d(image(x), (2, 3), return_indices=True),
        "unpool": lambda x, _: F.max_unpool1d(*F.max_pool1d(x, 2, 1, return_indices=True), 2, 1),
    },
    "mathematics": {
        "digamma": lambda x, _: (x.tanh() * 0.3 - 0.5).digamma(),
        "saturated": lambda x, _: F.binary_cross_entropy((x * 1e3).sigmoid(), x.detach().sigmoid()),
        "gaussian": lambda x, _: F.gaussian_nll_loss(x, x.cos(), x[:, 0].abs(), True, eps=0.5),
        "solve": lambda x, _: torch.linalg.solve(x @ x.T + torch.eye(4), x),
        "logdet": lambda x, _: (x @ x.T + torch.eye(4)).logdet(),
    },
    "layers": {
        "pools": lambda x, _: (F.max_pool2d(image(x), 2, 1, 1), F.adaptive_avg_pool2d(image(x), 2)),
        "bilinear": lambda x, _: F.interpolate(image(x), (5, 5), mode="bilinear"),
        "reflect": lambda x, _: F.pad(image(x), (1, 2, 1, 0), "reflect"),
        "instance_norm": lambda x, _: F.instance_norm(image(x)),
        "transposed": lambda x, _: F.conv_transpose2d(image(x), x.view(2, 3, 2, 2), stride=2),
        "smoothing": lambda x, rows: F.cross_entropy(x, rows, ignore_index=0, label_smoothing=0.1),
    },
}


@pytest.mark.parametrize(
    "group", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_values_and_gradients(group):
    check((QUICK | SLOW)[group])


class Recurrent(torch.nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x):
        if self.lengths:
            y, state = self.layer(rnn.pack_padded_sequence(x, self.lengths, enforce_sorted=False))
            y, _ = rnn.pad_packed_sequence(y)
        else:
            y, state = self.layer(x)
        results = [y, *state]
        return results, total(results)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("lengths", [None, [2, 4, 1]])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {"proj_size": 2}), ("GRU", {"bias": False}), ("RNN", {"nonlinearity": "relu"})],
)
def test_recurrent_layers(kind, options, lengths):
    torch.manual_seed(0)
    layer = getattr(torch.nn, kind)(5, 3, num_layers=2, bidirectional=True, **options)
    compare(Recurrent(layer, lengths), torch.randn(4, 3, 5))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def infer(function, x=None):
    return poptorch.inferenceModel(Function(function))(torch.eye(3) if x is None else x)


def line_of(function, offset=0):
    return f"test_operators.py:{function.__code__.co_firstlineno + offset}"


def test_unsupported_ops_are_all_listed():
    def model(x):
        y = torch.special.airy_ai(x)
        return torch.special.bessel_y0(y)

    with pytest.raises(ipusim.Error) as caught:
        infer(model)
    lines = str(caught.value).splitlines()
    assert "airy_ai" in lines[1] and line_of(model, 1) in lines[1]
    assert "bessel_y0" in lines[2] and line_of(model, 2) in lines[2]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot branch"),
        (lambda x: x.tolist(), "cannot branch"),
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: x.nonzero(), "depends on data"),
        (lambda x: x.tensor_split(x[0].long()), "depends on data"),
        (lambda x: x[0].long().repeat_interleave(x[1].long()), "depends on data"),
        (lambda x: x[: x.argmax()], "must be a constant"),
        (lambda x: F.one_hot(x.long()), "num_classes"),
        (lambda x: x[0].long().bincount(), "minlength"),
        (lambda x: x[0].as_strided((4,), (1,)), "outside its tensor"),
        (lambda x: x.sum().backward(), "autograd"),
    ],
)
def test_what_cannot_be_compiled_names_its_line(model, message):
    with pytest.raises(ipusim.Error, match=message) as caught:
        infer(model)
    assert line_of(model) in str(caught.value)


@pytest.mark.parametrize("copies", [True, False])
def test_a_hand_written_backward_is_refused_in_training(copies):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone() if copies else x

        @staticmethod
        def backward(_, dy):
            return -dy

    assert torch.equal(infer(Reversed.apply), torch.eye(3))
    with pytest.raises(ipusim.Error, match=r"test_operators.py:\d+.* is an autograd.Function"):
        check({"reversed": lambda x, _: Reversed.apply(x)})


def test_a_constant_that_is_overwritten_warns():
    count = torch.zeros(3)
    with pytest.warns(ipusim.IpusimWarning, match="register_buffer"):
        infer(lambda x: count.add_(x[0]))


def test_a_constant_can_be_read_in_a_loop_and_after_it():
    step = torch.arange(3.0)
    result = infer(lambda x: poptorch.for_loop(2, lambda y: y + step, [x])[0] * step)
    assert torch.equal(result, (torch.eye(3) + 2 * step) * step)


def test_a_layer_computes_in_the_type_of_its_activations():
    assert infer(torch.nn.Conv1d(3, 2, 1), torch.eye(3).half()).dtype == torch.half
    assert infer(torch.nn.Linear(3, 2).half()).dtype == torch.float


def test_halves_mix_with_floats_and_int32_indexes():
    def model(x):
        return torch.tensordot(x, x.half()), x.take_along_dim(x[:1].int(), 1)

    total, taken = infer(model)
    assert total == 3 and torch.equal(taken, torch.eye(3)[:, [1, 0, 0]])


def test_complex_numbers_are_for_inference_only():
    def turned(x, _=None):
        return torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 1j)

    assert torch.equal(infer(turned, torch.eye(2)), turned(torch.eye(2)))
    with pytest.raises(ipusim.Error, match="complex numbers at .*" + line_of(turned, 1)):
        check({"turned": turned})


def test_a_generator_warns():
    with pytest.warns(ipusim.IpusimWarning, match="generator"):
        infer(lambda x: x + torch.rand(3, generator=torch.Generator()))
