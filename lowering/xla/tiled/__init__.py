"""Running by the tile model: `execution="tiled"`, and the ops of tile programming.

`rules` has the tiled rule of each op kind; `reduction`, `contraction` and `lookups` run the three
kinds of plan on the arrays of `tile_axis`.
"""
