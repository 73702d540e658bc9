"""The machine model's constants that no source gives. docs/accuracy.md says how each was set."""

# Fitted: `python -m benchmarks.accuracy FOLDER --fit` refits them on half of the rows.

# Setting up one exchange, beyond its sync and the bytes that it moves.
EXCHANGE_START_CYCLES = 210.0
# The extra copies, at the edges and into padding, that come with regrouping an operand.
REGROUP_START_CYCLES = 600.0
# Stepping to the next contiguous run in a strided copy.
COPY_RUN_CYCLES = 3.0
# Transposing one element on a tile.
TRANSPOSE_CYCLES = 1.0
# Starting on another output row in a convolution's work list, in worker cycles.
CONVOLUTION_ROW_CYCLES = 28.0
# One 64-bit vector of multiply-accumulates outside the matrix unit.
VECTOR_MAC_CYCLES = 0.71
# Checking and converting the indices of a gather, and of a scatter.
GATHER_START_CYCLES = 1000.0
SCATTER_START_CYCLES = 1200.0
# Splitting indices into a partition and a row within it, when a gather's rows are split.
GATHER_SECOND_STAGE_CYCLES = 3500.0
# Moving one 64-bit word of a gather's result out of the planner's narrow columns.
GATHER_WORD_CYCLES = 3.4
# Preparing one 64-bit word of a scatter's new table and writing it back.
SCATTER_WORD_CYCLES = 13.0
# Starting one set of reduction vertices.
REDUCTION_START_CYCLES = 66.0
# Starting on another element of a pooling window, in worker cycles.
POOL_TAP_CYCLES = 37.0

# Fitted by hand, to whole programs.

# Unpacking one element into whole rows for a softmax, or into the layout of a dropout.
UNPACK_CYCLES = 5.5
# Control code that launches one set of vertices, and the code of one kernel that is no product.
CONTROL_CODE_BYTES = 18
SMALL_KERNEL_BYTES = 430
# The share of a link's rate that a ring of collectives achieves, in each direction.
RING_SHARE = 0.3
# What a hop between racks adds to each step of such a ring.
RACK_HOP_CYCLES = 22_000

# Guessed.

# Starting a set of copy vertices, taken to be like starting an elementwise one.
COPY_START_CYCLES = 200
# Copying one element to a place that is not word-aligned: one profile shows 21.7 on a C600.
UNALIGNED_COPY_CYCLES = 20
# Each separate piece that a tile receives in an exchange.
MESSAGE_CYCLES = 2
MESSAGE_CODE_BYTES = 4
# Beyond this many, pieces are taken to be gathered before they are sent, which bounds the code.
MOST_CODED_MESSAGES = 256
EXCHANGE_CODE_BYTES = 48
# The state of one vertex.
VERTEX_STATE_BYTES = 30
# Elementwise ops that are compiled into one vertex, and so share its state and its exchange.
FUSED_ELEMENTWISE_OPS = 4
# The stacks of a tile's workers and of its supervisor.
STACK_BYTES = 768
# The code of a kernel that multiplies matrices.
LARGE_KERNEL_BYTES = 1024
# Latency of one hop between IPUs, of a transfer from streaming memory and of one from the host.
LINK_LATENCY_SECONDS = 0.5e-6
STREAMING_LATENCY_SECONDS = 5e-6
HOST_LATENCY_SECONDS = 10e-6
