"""The choice of kernel for a mapped `dot_general_p`."""

from ipusim.tessellate_ipu._primitives import poplar_only
from ipusim.tessellate_ipu.core.tile_interpreter import IpuConvVertexType

__all__ = ["IpuConvVertexType"]

IpuConvPartial1x1Args = poplar_only("IpuConvPartial1x1Args")
IpuConvPartial1x1StaticArgs = poplar_only("IpuConvPartial1x1StaticArgs")
ipuGetTransformedOutStride = poplar_only("ipuGetTransformedOutStride")
ipuReverseTransformedOutStride = poplar_only("ipuReverseTransformedOutStride")
make_conv_partial1x1_attributes = poplar_only("make_conv_partial1x1_attributes")
