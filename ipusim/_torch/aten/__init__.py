"""The ATen ops that have rules. PyTorch's own decompositions reduce the others to these."""

from ipusim._torch.aten import algebra as algebra
from ipusim._torch.aten import elementwise as elementwise
from ipusim._torch.aten import embeddings as embeddings
from ipusim._torch.aten import indexing as indexing
from ipusim._torch.aten import losses as losses
from ipusim._torch.aten import norms as norms
from ipusim._torch.aten import pools as pools
from ipusim._torch.aten import products as products
from ipusim._torch.aten import random as random
from ipusim._torch.aten import recurrent as recurrent
from ipusim._torch.aten import reductions as reductions
from ipusim._torch.aten import resampling as resampling
from ipusim._torch.aten.operands import prepared, promoted
from ipusim._torch.aten.shapes import inverse_of

__all__ = ["inverse_of", "prepared", "promoted"]
