"""Move a layer between PyTorch's state dicts and Flax's variables. Importing this loads neither framework."""

from tek.convert.fields import flax_fields
from tek.convert.from_flax import to_pytorch
from tek.convert.from_pytorch import to_flax

__all__ = ["flax_fields", "to_flax", "to_pytorch"]
