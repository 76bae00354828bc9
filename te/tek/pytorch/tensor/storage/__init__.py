"""The parent of all storages, and each storage at TE's path. A storage is defined beside its tensor and quantizer."""

from tek.pytorch.tensor.storage.base import QuantizedTensorStorage, Shape, matrix_shape, public_arrays, separated

__all__ = ["QuantizedTensorStorage", "Shape", "matrix_shape", "public_arrays", "separated"]
