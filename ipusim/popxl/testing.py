"""Lists of dtypes, for tests to run over."""

from ipusim.popxl import dtypes

__all__ = ["get_all_dtypes", "get_all_int_dtypes"]


def get_all_dtypes() -> list[dtypes.dtype]:
    """Every dtype but `bool`."""
    return [each for each in dtypes._BY_NAME.values() if each is not dtypes.bool]


def get_all_int_dtypes(
    include_signed: bool = True, include_unsigned: bool = True
) -> list[dtypes.dtype]:
    wanted = {True: include_signed, False: include_unsigned}
    return [each for each in get_all_dtypes() if each.is_int and wanted[each.is_signed]]
