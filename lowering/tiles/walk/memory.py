"""What each set of tiles holds: all the time, at its peak, and on its fullest tile."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from ipusim.ir.graph import Kind, Origin
from ipusim.ir.program import Program
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Ints
from ipusim.lowering.tiles.op_plan import OpPlan, PerTile
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk.allocator import aligned, buffers_on, top_address
from ipusim.lowering.tiles.walk.liveness import held_on_tile, needed_by_step
from ipusim.lowering.tiles.walk.routine import Place, Routine, Step, Storage, seen_from
from ipusim.lowering.tiles.walk.steps import Machine

_CODE = {
    "control_code": "code_bytes",
    "vertex_state": "vertex_state_bytes",
    "exchange_code": "exchange_code_bytes",
}


@dataclass(frozen=True)
class Memory:
    """The memory of one set of tiles. Each array has one entry a tile."""

    place: Place
    always_live: dict[str, Ints]  # by category
    temporary: Ints  # at each tile's own peak
    residents: list[tuple[Storage, str]]  # variables and constants, with their categories

    @property
    def resident(self) -> Ints:
        return sum(self.always_live.values(), np.zeros_like(self.temporary))

    @property
    def code(self) -> Ints:
        parts = (each for name, each in self.always_live.items() if name.endswith("_code"))
        return sum(parts, np.zeros_like(self.temporary))

    @property
    def total(self) -> Ints:
        return self.resident + self.temporary


@dataclass(frozen=True)
class Peak:
    """The fullest moment of one tile."""

    path: list[tuple[Routine, int]]  # the step in the main routine, then those inside it
    origin: Origin  # of the innermost step
    working_bytes: int  # what the innermost step needs for itself

    @property
    def step(self) -> Step | None:
        return self.path[-1][0].steps[self.path[-1][1]] if self.path else None


def find_memory(machine: Machine, routines: list[Routine], program: Program) -> dict[Place, Memory]:
    main = routines[-1]
    residents: dict[Place | None, list[tuple[Storage, str]]] = defaultdict(list)
    for value in main.parameters:
        tensor = value.storage.tensor
        if tensor.kind is not Kind.STREAM:
            category = program.port(tensor).category or "variables"
            residents[value.storage.place].append((value.storage, category))
    for value in machine.constants.values():
        # A scalar lives in the state of the vertices that read it.
        if value.storage.layout and value.storage.tensor.size > 1:
            residents[value.storage.place].append((value.storage, "constants"))
    plans: dict[Place, Counter[OpPlan]] = defaultdict(Counter)
    for routine in routines:
        for step in routine.steps:
            plans[step.place][step.plan] += 1

    found = {}
    for place in (place for ipu in range(machine.ipus) for place in machine.places(ipu)):
        zeros = np.zeros(machine.at(place).tiles, dtype=np.int64)
        always: dict[str, Ints] = defaultdict(zeros.copy)
        machine.spreader.spread(storage for storage, _ in residents[place])
        for storage, category in residents[place]:
            storage.add_to(always[category])
        kernels = sorted(kernel for plan in plans[place] for kernel in plan.kernels)
        for widest in {kernel.name: kernel for kernel in kernels}.values():
            always["vertex_code"][: widest.tiles] += widest.nbytes
        for category, field in _CODE.items():
            start = 0
            for plan, count in plans[place].items():
                is_shared = plan.shares_code or machine.choices.outline
                copies = 1 if is_shared and category != "control_code" else count
                start = _deal_out(always[category], getattr(plan, field), copies, start)
        always["stack"] += constants.STACK_BYTES * (always["vertex_state"] > 0)
        memory = Memory(place, dict(always), main.peaks.get(place, zeros), residents[place])
        memory.always_live["gaps"] = _gaps(memory, main, machine.target)
        found[place] = memory
    return found


def _deal_out(tiles: Ints, code: PerTile, copies: int, start: int) -> int:
    """Add copies of an op's code. That of small ops is dealt round the tiles, as their data is.

    Returns the tile at which the next small op starts.
    """
    used = code[code != 0] if isinstance(code, np.ndarray) and code.ndim else tiles
    if not 0 < 2 * len(used) <= len(tiles):
        tiles += copies * code
        return start
    if copies == 1 and start + len(used) <= len(tiles):
        tiles[start : start + len(used)] += used
        return start + len(used)
    slots = np.arange(start, start + copies * len(used)) % len(tiles)
    np.add.at(tiles, slots, np.tile(used, copies))
    return int(slots[-1]) + 1


def _gaps(memory: Memory, main: Routine, target: Target) -> Ints:
    """What the fullest tile loses between its buffers, and any tile to code that is too long."""
    total, gaps = memory.total, np.zeros_like(memory.temporary)
    tile = int(total.argmax())
    sizes = [storage.bytes_on(tile) for storage, _ in memory.residents]
    base = int(memory.resident[tile]) + sum(map(aligned, sizes)) - sum(sizes)
    top = top_address(buffers_on(main, memory.place, tile), base, target)
    gaps[tile] = max(0, top - total[tile])
    # No other part of a tile is of use to such code, so all of it counts as lost.
    excess = memory.code - target.plain_bytes
    return np.maximum(gaps, (excess > 0) * (target.bytes_per_tile + excess - total))


def find_peak(main: Routine, place: Place, tile: int) -> Peak:
    path: list[tuple[Routine, int]] = []
    caller: Step | None = None
    origin = Origin()
    routine: Routine | None = main
    working = 0
    while routine and routine.steps:
        needs = np.zeros(len(routine.steps), np.int64)
        for index in routine.steps_at.get(place, ()):
            needs[index] = needed_by_step(routine.steps[index], place, tile)
        index = int(np.argmax(held_on_tile(routine, place, tile) + needs))
        path.append((routine, index))
        origin, caller = seen_from(caller, routine.steps[index].origin), routine.steps[index]
        working = int(needs[index])
        callees = (callee for callee, _ in routine.steps[index].callees if place in callee.peaks)
        routine = next((c for c in callees if c.peaks[place][tile] == working), None)
    return Peak(path, origin, working)
