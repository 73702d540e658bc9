"""`DataLoader`, whose batches hold what one call of a model takes, and its asynchronous modes."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.utils import data

from ipusim.ir.errors import IpusimWarning
from ipusim.poptorch._errors import Error, Refused
from ipusim.poptorch._logging import logger
from ipusim.poptorch._rebatching import joined, regrouped
from ipusim.poptorch._settings import require_type
from ipusim.poptorch.enums import DataLoaderMode, SharingStrategy
from ipusim.poptorch.options import Options


class DataLoader(data.DataLoader):
    """torch's loader, where `batch_size` is the micro-batch and `drop_last` is the default.

    Each item holds `combinedBatchSize` samples: a micro-batch for every device iteration, step of
    accumulation and group of replicas. With `DataLoaderMode.AsyncRebatched`, the workers' batches
    are regrouped, so that one remainder is left and not one for each worker.
    """

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        require_type(options, Options, "The first argument of DataLoader")
        is_shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        is_iterable = isinstance(dataset, data.IterableDataset)
        if batch_sampler is not None:
            _check_sampler_is_alone(batch_size, shuffle, is_shared)
            batch_size = getattr(batch_sampler, "batch_size", 1)
        options._freeze()
        self._options, self._drops_last = options, drop_last
        self._accessor: AsynchronousDataAccessor | None = None
        micro_batches = _micro_batches(options)
        combined = self._combined = None if batch_size is None else batch_size * micro_batches
        self._sampled_batches = None if batch_sampler is None else micro_batches
        self._regrouped_size = None

        if is_shared:
            dataset, shuffle = _Share(dataset, options, combined, drop_last, bool(shuffle)), False
        if is_iterable and num_workers > 1 and "worker_init_fn" not in kwargs:
            logger.warning(
                "Each of the %d workers reads the whole IterableDataset, unless it divides "
                "itself among them. Otherwise give a worker_init_fn that does.",
                num_workers,
            )

        if batch_sampler is not None:
            kwargs["batch_sampler"] = batch_sampler
        elif combined and _regroups(mode, drop_last) and (is_iterable or rebatched_worker_size):
            if (rebatched_worker_size or 0) > combined:
                raise Refused(
                    f"rebatched_worker_size, {rebatched_worker_size}, can be at most the "
                    f"combined batch size, {combined}."
                )
            self._regrouped_size = combined
            kwargs.update(batch_size=rebatched_worker_size or combined, drop_last=False)
        else:
            kwargs.update(batch_size=combined, drop_last=drop_last and combined is not None)
        if rebatched_worker_size and not self._regrouped_size:
            _warn_of_idle("rebatched_worker_size", "the loader regroups no batches")
        if async_options and mode == DataLoaderMode.Sync:
            _warn_of_idle("async_options", "the mode is Sync")
        if persistent_workers is None:
            persistent_workers = num_workers > 0
        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=persistent_workers,
            **kwargs,
        )
        if not drop_last and not is_iterable:
            self._warn_of_short_batch()
        if mode != DataLoaderMode.Sync:
            if "rebatched_size" in (async_options or {}):
                raise Refused(
                    "The loader sets rebatched_size itself. Take it out of async_options."
                )
            self._accessor = AsynchronousDataAccessor(_Epochs(self), **(async_options or {}))

    @property
    def combinedBatchSize(self) -> int | None:
        return self._combined

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stop the workers of an asynchronous loader, for good."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __iter__(self) -> Any:
        return self._epoch() if self._accessor is None else iter(self._accessor)

    def __len__(self) -> int:
        if self._regrouped_size:
            is_iterable = isinstance(self.dataset, data.IterableDataset)
            samples: Any = self.dataset if is_iterable else self.sampler
            return _count_groups(len(samples), self._regrouped_size, self._drops_last)
        return _count_groups(super().__len__(), self._sampled_batches or 1, self._drops_last)

    def _epoch(self) -> Iterator[Any]:
        if isinstance(self.dataset, _Share):
            self.dataset.start_epoch()
        with warnings.catch_warnings():
            # The workers never touch JAX, so its threads do not hinder them.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            batches = super().__iter__()
        if self._regrouped_size:
            return regrouped(batches, self._regrouped_size, self._drops_last)
        if self._sampled_batches and self._sampled_batches > 1:
            return joined(batches, self._sampled_batches, self._drops_last)
        return batches

    def _warn_of_short_batch(self) -> None:
        source: Any = self.batch_sampler if self._sampled_batches else self.sampler
        unit = "batches" if self._sampled_batches else "samples"
        step = self._sampled_batches or self._combined or 1
        advice = "A compiled model takes one size only: pad it, or use drop_last=True."
        try:
            left = len(source) % step
        except (TypeError, NotImplementedError):
            logger.warning("The sampler has no length, so the last batch may be short. %s", advice)
            return
        if left:
            logger.warning("The last batch holds %d %s and not %d. %s", left, unit, step, advice)


class AsynchronousDataAccessor:
    """Iterates over a dataset or a loader, anew for each `for`, and can regroup its batches.

    PopTorch reads ahead in a process of its own. Here only a loader's own workers (`num_workers`)
    read ahead, so the values are always those of a plain loop. The five arguments that tune that
    process and its buffer have no effect, and warn when they are changed.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader):
            _check_can_be_wrapped(dataset, rebatched_size)
        if rebatched_size is not None and rebatched_size < 2:
            raise Refused(f"rebatched_size takes None, or 2 or more, not {rebatched_size}.")
        changed = {
            "buffer_size": buffer_size != 3,
            "miss_sleep_time_in_ms": miss_sleep_time_in_ms != 0.1,
            "load_indefinitely": not load_indefinitely,
            "early_preload": early_preload,
            "sharing_strategy": sharing_strategy != SharingStrategy.ForkServer,
        }
        if names := ", ".join(name for name, is_changed in changed.items() if is_changed):
            warnings.warn(
                f"No effect in ipusim, which starts no process to load data: {names}. "
                "To read ahead, give the loader num_workers.",
                IpusimWarning,
                stacklevel=2,
            )
        self.rebatched_size = rebatched_size
        self._dataset = dataset
        self._source = _with_own_workers(dataset)
        self._batches: Iterator[Any] | None = self._start()
        self._is_at_start = True

    def terminate(self) -> None:
        """Let go of the data, which stops a loader's workers."""
        self._source = self._batches = None
        if isinstance(self._dataset, _Epochs):
            self._dataset.loader._iterator = None

    def __len__(self) -> int:
        if self.rebatched_size is None:
            return len(self._dataset)
        return len(self._dataset) * self._dataset.batch_size // self.rebatched_size

    def __iter__(self) -> Self:
        self._running()
        if not self._is_at_start:
            self._batches, self._is_at_start = self._epoch(), True
        return self

    def __next__(self) -> Any:
        self._is_at_start = False
        return next(self._running())

    def _running(self) -> Iterator[Any]:
        if self._batches is None:
            raise Refused("This loader was stopped by terminate(). Make a new one.")
        return self._batches

    def _epoch(self) -> Iterator[Any]:
        if self.rebatched_size is None:
            return iter(self._source)
        return regrouped(self._source, self.rebatched_size, drop_last=True)

    def _start(self) -> Iterator[Any]:
        """The first epoch, with its first item read, so that a broken dataset fails at once."""
        try:
            batches = self._epoch()
            return itertools.chain([next(batches)], batches)
        except StopIteration:
            raise Error(
                "The data's worker thread failed to start: there is not one whole batch. "
                "Give more data, or a smaller batch."
            ) from None
        except Exception as error:
            logger.error("Reading the first batch failed.", exc_info=error)
            raise Error(
                f"The data's worker thread failed to start: the first batch raised {error!r}."
            ) from error


class _Epochs:
    """A loader as its own accessor sees it. A copy, so that the two form no cycle."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = _with_own_workers(loader)

    def __iter__(self) -> Iterator[Any]:
        return self.loader._epoch()

    def __len__(self) -> int:
        return DataLoader.__len__(self.loader)


class _Share(data.Dataset):
    """One process's part of a dataset. When shuffled, of a permutation that all of them draw."""

    def __init__(
        self, dataset: Any, options: Options, step: int | None, drop_last: bool, shuffle: bool
    ) -> None:
        way_out = "or pass auto_distributed_partitioning=False"
        if isinstance(dataset, data.IterableDataset):
            raise Refused(
                f"An IterableDataset cannot be shared out. Use a map-style one, {way_out}."
            )
        if step is None:
            raise Refused(f"Sharing a dataset out needs a batch_size. Give one, {way_out}.")
        if shuffle and not options.exists("random_seed"):
            raise Refused(f"Processes must shuffle alike. Call Options.randomSeed, {way_out}.")
        total = len(dataset)
        processes, rank = options.Distributed.numProcesses, options.Distributed.processId
        size, extra = divmod(total, processes)
        if drop_last:
            size, extra = size - size % step, 0
        self._dataset = dataset
        self._start, self._size = rank * size + min(rank, extra), size + (rank < extra)
        # Every other shuffled epoch starts later, to reach what whole batches leave out.
        self._shift = total % size if drop_last and size else 0
        self._epochs = 0
        self._generator_state = None
        # Shared, since persistent workers must see each epoch's order.
        self._indices = torch.arange(self._start, self._start + self._size).share_memory_()
        if shuffle:
            self._generator_state = torch.Generator().manual_seed(options.random_seed).get_state()

    def start_epoch(self) -> None:
        if self._generator_state is None:
            return
        generator = torch.Generator().set_state(self._generator_state)
        order = torch.randperm(len(self._dataset), generator=generator)
        self._generator_state = generator.get_state()
        self._epochs += 1
        start = self._start + (self._shift if self._epochs % 2 else 0)
        self._indices.copy_(order[start : start + self._size])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._indices[index])]


def _warn_of_idle(argument: str, reason: str) -> None:
    warnings.warn(f"{argument} has no effect, since {reason}.", IpusimWarning, stacklevel=3)


def _micro_batches(options: Options) -> int:
    groups = options.replication_factor // options.input_group_size
    return options.device_iterations * options.Training.gradient_accumulation * groups


def _regroups(mode: DataLoaderMode, drop_last: bool) -> bool:
    return mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and not drop_last)


def _count_groups(items: int, size: int, drop_last: bool) -> int:
    return (items if drop_last else items + size - 1) // size


def _with_own_workers(source: Any) -> Any:
    """A loader keeps one set of persistent workers, which two loops cannot use at once."""
    if not isinstance(source, data.DataLoader):
        return source
    twin = copy.copy(source)
    twin._iterator = None
    return twin


def _check_sampler_is_alone(batch_size: int | None, shuffle: bool | None, is_shared: bool) -> None:
    if batch_size != 1 or shuffle:
        raise Error("A batch_sampler decides size and order. Leave batch_size and shuffle out.")
    if is_shared:
        raise Error(
            "A batch_sampler must share the data among processes itself. "
            "Pass auto_distributed_partitioning=False."
        )


def _check_can_be_wrapped(loader: DataLoader, rebatched_size: int | None) -> None:
    if loader._accessor is not None:
        raise Error("The loader is asynchronous already. Use it as it is, or in mode Sync.")
    may_be_short = not loader._drops_last and (loader.combinedBatchSize or 1) > 1
    if may_be_short and loader._sampled_batches is None and rebatched_size is None:
        raise Refused("To wrap a loader that has drop_last=False, give a rebatched_size.")
