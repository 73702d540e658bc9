"""The ATen ops that have rules. PyTorch's own decompositions reduce the others to these."""

from ipusim._torch.aten import elementwise as elementwise
from ipusim._torch.aten import losses as losses
from ipusim._torch.aten import norms as norms
from ipusim._torch.aten import pools as pools
from ipusim._torch.aten import products as products
from ipusim._torch.aten import random as random
from ipusim._torch.aten import recurrent as recurrent
from ipusim._torch.aten import reductions as reductions
from ipusim._torch.aten.elementwise import promoted
from ipusim._torch.aten.indexing import with_static_indices
from ipusim._torch.aten.shapes import inverse_of, with_gradient_of

__all__ = ["inverse_of", "promoted", "with_gradient_of", "with_static_indices"]
