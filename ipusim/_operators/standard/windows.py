"""The geometry of a sliding window, which convolution and pooling share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ipusim._operators import limits
from ipusim.ir.errors import Error


@dataclass(frozen=True)
class Window:
    """Every field has one entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def output_sizes(self, sizes: Sequence[int], ceil_mode: int = 0) -> tuple[int, ...]:
        counts = []
        for size, span, stride, (before, after) in zip(
            sizes, self.spans, self.strides, self.pads, strict=True
        ):
            room = size + before + after - span
            count = (-(-room // stride) if ceil_mode else room // stride) + 1
            if ceil_mode and (count - 1) * stride >= size + before:
                count -= 1  # no window may start in the padding at the end
            if count < 1:
                raise Error(f"a window of {span} does not fit in a padded axis of {room + span}")
            counts.append(count)
        return tuple(counts)

    def taps(self, counts: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        """For each kernel element, the padded positions that it meets in `counts` windows."""
        if math.prod(self.kernel) > limits.UNROLLED_ITERATIONS:
            raise Error(f"its kernel is past the limit of {limits.UNROLLED_ITERATIONS:,} elements")
        for offsets in itertools.product(*map(range, self.kernel)):
            yield tuple(
                slice(offset * dilation, offset * dilation + (count - 1) * stride + 1, stride)
                for offset, dilation, count, stride in zip(
                    offsets, self.dilations, counts, self.strides, strict=True
                )
            )


def window(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Window:
    """Reads ONNX's attributes for an input whose spatial axes have `sizes`."""
    rank = len(sizes)
    ones = (1,) * rank
    kernel, steps, gaps = tuple(kernel_shape), tuple(strides or ones), tuple(dilations or ones)
    for name, values in (("kernel_shape", kernel), ("strides", steps), ("dilations", gaps)):
        if len(values) != rank or not all(0 < value <= limits.AXIS_LENGTH for value in values):
            raise Error(f"{name} must be {rank} positive numbers, not {list(values)}")
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        totals = [
            max(0, (-(-size // step) - 1) * step + (k - 1) * gap + 1 - size)
            for size, k, step, gap in zip(sizes, kernel, steps, gaps, strict=True)
        ]
        return Window(kernel, steps, gaps, split_padding(totals, auto_pad))
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise Error(f"{auto_pad!r} is not a value of auto_pad")
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    if len(pads) != 2 * rank or not all(0 <= pad <= limits.AXIS_LENGTH for pad in pads):
        raise Error(f"pads must be {2 * rank} numbers, none negative, not {list(pads)}")
    return Window(kernel, steps, gaps, tuple(zip(pads[:rank], pads[rank:], strict=True)))


def split_padding(totals: Sequence[int], auto_pad: str) -> tuple[tuple[int, int], ...]:
    """Halves each total. The odd element goes to the end under SAME_UPPER, else to the start."""
    halves = [(total // 2, total - total // 2) for total in totals]
    return tuple(halves if auto_pad == "SAME_UPPER" else [(b, a) for a, b in halves])
