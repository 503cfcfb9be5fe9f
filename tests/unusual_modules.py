"""Modules from 6 features to 2 logits, written in the many ways that PyTorch allows."""

import torch
from layers import Apply
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


def freeze_layer(layer):
    """Return `layer`, frozen at values that follow from no seed."""
    for parameter in layer.requires_grad_(False).parameters():
        parameter.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 3)
    return layer


def build_mlp(*hidden_layers, first_layer=nn.Linear):
    return nn.Sequential(first_layer(6, 8), *hidden_layers, nn.Tanh(), nn.Linear(8, 2))


def build_checkpointed(use_reentrant):
    def run_block(values, block):
        if not torch.is_grad_enabled():
            return block(values)
        return checkpoint(block, values, use_reentrant=use_reentrant)

    return build_mlp(Apply(run_block, nn.Sequential(nn.Tanh(), nn.Linear(8, 8))))


class MaxNormLinear(nn.Linear):
    max_norm = 0.5

    def forward(self, features):
        self.weight.data = torch.renorm(self.weight.data, p=2, dim=0, maxnorm=self.max_norm)
        return super().forward(features)


class LooseMaxNormLinear(MaxNormLinear):
    max_norm = 1000


class ClampedLinear(nn.Linear):
    def forward(self, features):
        with torch.no_grad():
            self.weight.clamp_(-0.3, 0.3)
        return super().forward(features)


class MergingLora(nn.Module):
    """In evaluation mode, the adapter is added to the frozen weight."""

    def __init__(self):
        super().__init__()
        self.base, self.is_merged = freeze_layer(nn.Linear(6, 2)), False
        self.down, self.up = nn.Parameter(torch.randn(2, 6) / 3), nn.Parameter(torch.zeros(2, 2))

    def train(self, mode=True):
        if self.is_merged == mode:
            self.base.weight.data.add_((self.up @ self.down).detach(), alpha=-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, features):
        outputs = self.base(features)
        return outputs if self.is_merged else outputs + features @ self.down.T @ self.up.T


class CachingLinear(nn.Linear):
    """`eval()` computes the effective weight once."""

    def train(self, mode=True):
        self.cached_weight = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, features):
        weight = self.weight.tanh() if self.training else self.cached_weight
        return F.linear(features, weight, self.bias)


def build_with_parameter_hook(hook):
    network = build_mlp()
    network[0].weight.register_hook(hook)
    return network


def build_with_backward_hook():
    network = build_mlp()
    network[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 1.01,))
    return network


def clamp_gradient(values):
    if values.requires_grad:
        values.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
    return values


class ScaledGradient(torch.autograd.Function):
    """Its gradient is 0.1% larger than that of its forward pass."""

    generate_vmap_rule = True
    forward = staticmethod(lambda values: values.clone())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: 1.001 * gradient)


class ClosureAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.adapter = freeze_layer(nn.Linear(6, 6)), nn.Linear(6, 6)
        self.head = nn.Linear(6, 2)
        self.backbone.register_forward_hook(lambda _, __, hidden: hidden + self.adapter(hidden))

    def forward(self, features):
        return self.head(self.backbone(features).tanh())


class MomentumEncoder(nn.Module):
    def __init__(self, writes_data=False):
        super().__init__()
        self.online, self.teacher = build_mlp(), build_mlp().requires_grad_(False)
        self.writes_data = writes_data

    def forward(self, features):
        if not self.training:
            return self.teacher(features)
        pairs = zip(self.teacher.parameters(), self.online.parameters(), strict=True)
        for average, current in pairs:
            if self.writes_data:
                average.data = 0.7 * average.data + 0.3 * current.data
            else:
                average.lerp_(current.detach(), 0.3)
        return self.online(features)


class Centering(nn.Module):
    def __init__(self, replaces_buffer=False):
        super().__init__()
        self.register_buffer("center", torch.zeros(8), persistent=False)
        self.replaces_buffer = replaces_buffer

    def forward(self, values):
        if self.training and self.replaces_buffer:
            self.center = self.center.lerp(values.detach().mean(0), 0.3)
        elif self.training:
            self.center.lerp_(values.detach().mean(0), 0.3)
        return values - self.center


class WarmUp(nn.Module):
    """Its gain rises with the number of steps that the client has taken, and jumps at the fifth."""

    def __init__(self):
        super().__init__()
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, values):
        self.step_count += self.training
        return values * (1 + self.step_count / 10 + (self.step_count > 4))


class ActNorm(nn.Module):
    """The first training batch initializes its shift."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("is_initialized", torch.tensor(False))

    def forward(self, values):
        if self.training and not self.is_initialized:
            self.shift.data.copy_(-values.detach().mean(0))
            self.is_initialized.fill_(True)
        return values + self.shift


class Recording(nn.Module):
    """It keeps its last input and a log, and reads neither."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def forward(self, values):
        self.last_input = values.detach()
        self.shapes.append(values.shape)
        return values


class Alternating(nn.Module):
    """Every other step leaves one branch without a gradient."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, values):
        self.step_count += self.training
        return self.branches[self.step_count % 2](values)


class FrozenNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(8))

    def train(self, mode=True):
        super().train(mode)
        self[0].eval().requires_grad_(False)
        return self


def build_pruned(*sizes):
    return prune.custom_from_mask(nn.Linear(*sizes), "weight", torch.arange(48).view(8, 6) % 3 > 0)


def build_tied():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return build_mlp(first, nn.Tanh(), second)


def build_sequence_network(layer, function=lambda values, layer: layer(values)):
    """`function(values, layer)` maps [row, 2, 4] to 8 values a row."""
    return build_mlp(nn.Unflatten(1, (2, 4)), Apply(function, layer), nn.Flatten())


MODULES = {
    "ReLU network": lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)),
    "LayerNorm": lambda: build_mlp(nn.LayerNorm(8)),
    "BatchNorm": lambda: build_mlp(nn.BatchNorm1d(8)),
    "cumulative BatchNorm": lambda: build_mlp(nn.BatchNorm1d(8, momentum=None)),
    "BatchNorm that train() freezes": lambda: build_mlp(FrozenNorm()),
    "convolution": lambda: build_sequence_network(nn.Conv1d(2, 2, 3, padding=1)),
    "LSTM": lambda: build_sequence_network(
        nn.LSTM(4, 4, batch_first=True), lambda values, lstm: lstm(values)[0]
    ),
    "Transformer": lambda: build_sequence_network(
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    ),
    "tied weights": build_tied,
    "unused layer": lambda: build_mlp(Apply(lambda values, _: values, nn.Linear(2, 2))),
    "alternating branches": lambda: build_mlp(Alternating()),
    "checkpointing": lambda: build_checkpointed(False),
    "reentrant checkpointing": lambda: build_checkpointed(True),
    "weight.data, bound reached": lambda: build_mlp(first_layer=MaxNormLinear),
    "weight.data, bound not reached": lambda: build_mlp(first_layer=LooseMaxNormLinear),
    "weight clamped in place": lambda: build_mlp(first_layer=ClampedLinear),
    "LoRA that merges in eval()": MergingLora,
    "weight cached in eval()": lambda: CachingLinear(6, 2),
    "masking gradient hook": lambda: build_with_parameter_hook(lambda gradient: gradient.triu()),
    "rarely active gradient hook": lambda: build_with_parameter_hook(
        lambda gradient: gradient.clamp(-0.1, 0.1)
    ),
    "backward hook": build_with_backward_hook,
    "hook on an activation": lambda: build_mlp(Apply(clamp_gradient)),
    "gradient 0.1% larger": lambda: build_mlp(Apply(ScaledGradient.apply)),
    "closure over self": ClosureAdapter,
    "momentum encoder": MomentumEncoder,
    "momentum encoder through .data": lambda: MomentumEncoder(writes_data=True),
    "non-persistent buffer": lambda: build_mlp(Centering()),
    "replaced buffer": lambda: build_mlp(Centering(replaces_buffer=True)),
    "step counter": lambda: build_mlp(WarmUp()),
    "data-dependent initialization": lambda: build_mlp(ActNorm()),
    "attributes that are only written": lambda: build_mlp(Recording()),
    "pruning": lambda: build_mlp(first_layer=build_pruned),
    "weight norm": lambda: build_mlp(parametrizations.weight_norm(nn.Linear(8, 8))),
    "spectral norm": lambda: build_mlp(parametrizations.spectral_norm(nn.Linear(8, 8))),
}


def build_module(name):
    return MODULES[name]()
