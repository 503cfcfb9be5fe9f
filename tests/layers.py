"""A layer that wraps a function, for the tests' networks."""

from torch import nn


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, values):
        return self.function(values, *self.layers)
