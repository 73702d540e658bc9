"""Matrix decompositions, written as tile programs."""

from ipusim.tessellate_ipu.linalg.tile_linalg_hessenberg import ipu_hessenberg
from ipusim.tessellate_ipu.linalg.tile_linalg_jacobi import ipu_eigh
from ipusim.tessellate_ipu.linalg.tile_linalg_qr import ipu_qr

__all__ = ["ipu_eigh", "ipu_hessenberg", "ipu_qr"]
