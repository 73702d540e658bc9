import pytest

torch = pytest.importorskip("torch")

from ipusim.ir.errors import IpusimWarning  # noqa: E402
from ipusim.poptorch._dataloader import AsynchronousDataAccessor, DataLoader  # noqa: E402
from ipusim.poptorch._errors import Error  # noqa: E402
from ipusim.poptorch.enums import DataLoaderMode, SharingStrategy  # noqa: E402
from ipusim.poptorch.options import Options  # noqa: E402


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": i, "pair": (i, -i)} for i in range(11))


def values(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.filterwarnings("ignore:rebatched_worker_size has no effect")
@pytest.mark.parametrize("mode", DataLoaderMode)
@pytest.mark.parametrize("drop_last", [True, False])
def test_an_item_is_one_call(mode, drop_last):
    opts = Options().deviceIterations(2)
    opts.Training.gradientAccumulation(2)
    loader = DataLoader(opts, range(19), 2, drop_last=drop_last, mode=mode, rebatched_worker_size=3)
    expected = [list(range(8)), list(range(8, 16))] + ([] if drop_last else [[16, 17, 18]])
    next(iter(loader))
    assert values(loader) == values(loader) == expected
    assert (len(loader), loader.combinedBatchSize) == (len(expected), 8)
    with pytest.raises(AttributeError, match="frozen"):
        opts.deviceIterations(1)


def test_every_mode_shuffles_alike():
    def epochs(mode):
        loader = DataLoader(Options().randomSeed(1), range(8), 2, shuffle=True, mode=mode)
        return values(loader), values(loader)

    assert epochs(DataLoaderMode.Async) == epochs(DataLoaderMode.Sync)


def test_structures_are_rebatched():
    mode = DataLoaderMode.AsyncRebatched
    loader = DataLoader(Options(), Stream(), 4, mode=mode, rebatched_worker_size=3)
    assert [each["pair"][1].tolist() for each in loader] == [[0, -1, -2, -3], [-4, -5, -6, -7]]
    with pytest.raises(TypeError, match="no len"):
        len(loader)
    with pytest.raises(Error, match="Only tensors can be rebatched"):
        DataLoader(Options(), [(1, "a")] * 4, 2, mode=mode, rebatched_worker_size=1)


def test_a_samplers_batches_are_joined():
    sampler = [[0], [1, 2], [3], [4], [5]]
    loader = DataLoader(Options().deviceIterations(2), range(6), batch_sampler=sampler)
    assert (values(loader), len(loader)) == ([[0, 1, 2], [3, 4]], 2)
    with pytest.raises(Error, match="Leave batch_size"):
        DataLoader(Options(), range(6), 2, batch_sampler=sampler)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [2, 2, 2]), (False, [4, 4, 3])])
def test_processes_get_separate_shares(shuffle, drop_last, sizes):
    loaders = []
    for rank in range(3):
        opts = Options().randomSeed(0)
        opts.Distributed.configureProcessId(rank, 3)
        loaders.append(DataLoader(opts, range(11), 2, shuffle, drop_last=drop_last))
    epochs = [[torch.cat(list(each)).tolist() for each in loaders] for _ in range(2)]
    for shares in epochs:
        assert list(map(len, shares)) == sizes
        assert len(set().union(*shares)) == sum(sizes)
    assert (epochs[0] != epochs[1]) == shuffle


def test_an_accessors_life():
    with pytest.warns(IpusimWarning, match="sharing_strategy"):
        accessor = AsynchronousDataAccessor(torch.eye(2), sharing_strategy=SharingStrategy.Fork)
    assert values(accessor) == values(accessor) == [[1, 0], [0, 1]]
    accessor.terminate()
    with pytest.raises(AssertionError, match="terminate"):
        iter(accessor)
    with pytest.raises(Error, match="worker thread failed to start"):
        AsynchronousDataAccessor([])
    with pytest.raises(Error, match="asynchronous already"):
        AsynchronousDataAccessor(DataLoader(Options(), range(2), mode=DataLoaderMode.Async))
