"""The faults of real hardware. Programs name them in `except`, and no emulated device has one."""

import enum

from ipusim._graphcore.errors import poplar_runtime_error

RecoveryAction = enum.Enum(
    "RecoveryAction", "IPU_RESET LINK_RESET PARTITION_RESET FULL_RESET", start=0
)


class poplar_system_runtime_error(poplar_runtime_error):
    pass


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    recoveryAction: RecoveryAction


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    pass
