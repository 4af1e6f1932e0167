"""Named tensors as one vector, in the order of their names so that all parties agree on it."""

from torch import Tensor

from crswin_nnunet.federated.messages import Tensors
from crswin_nnunet.federated.tensors import flattened


def as_vector(tensors: Tensors) -> Tensor:
    return flattened(tensors[name] for name in sorted(tensors))


def as_tensors(vector: Tensor, like: Tensors) -> Tensors:
    names = sorted(like)
    parts = dict(zip(names, vector.split([like[name].numel() for name in names]), strict=True))
    return {name: parts[name].view(tensor.shape) for name, tensor in like.items()}
