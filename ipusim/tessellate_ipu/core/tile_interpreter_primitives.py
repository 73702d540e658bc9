"""Names that describe C++ vertices to Poplar. Each can be imported, and refuses to be called."""

from ipusim.tessellate_ipu._primitives import poplar_only

IpuType = poplar_only("IpuType")
IpuTileMapEquation = poplar_only("IpuTileMapEquation")
IpuVertexIOType = poplar_only("IpuVertexIOType")
from_ipu_type_to_numpy_dtype = poplar_only("from_ipu_type_to_numpy_dtype")
from_numpy_dtype_to_ipu_type = poplar_only("from_numpy_dtype_to_ipu_type")
get_ipu_tile_primitive_translation = poplar_only("get_ipu_tile_primitive_translation")
get_ipu_type_name = poplar_only("get_ipu_type_name")
make_ipu_shaped_array = poplar_only("make_ipu_shaped_array")
make_ipu_vertex_attributes = poplar_only("make_ipu_vertex_attributes")
make_ipu_vertex_constant_info = poplar_only("make_ipu_vertex_constant_info")
make_ipu_vertex_in_info = poplar_only("make_ipu_vertex_in_info")
make_ipu_vertex_inout_info = poplar_only("make_ipu_vertex_inout_info")
make_ipu_vertex_inputs = poplar_only("make_ipu_vertex_inputs")
make_ipu_vertex_io_info = poplar_only("make_ipu_vertex_io_info")
make_ipu_vertex_name_templated = poplar_only("make_ipu_vertex_name_templated")
make_ipu_vertex_out_info = poplar_only("make_ipu_vertex_out_info")
make_ipu_vertex_outputs = poplar_only("make_ipu_vertex_outputs")
