"""Encoding of a Flower app's named tensors, of mixed dtypes and shapes, within a bit budget."""
