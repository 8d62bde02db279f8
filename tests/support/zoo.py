"""Small versions of the usual architectures, exported by PyTorch's own exporters."""

import warnings

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x)


class Gate(Residual):
    def forward(self, x):
        return x * self.body(x.mean((2, 3), keepdim=True))


class Dense(Residual):
    def forward(self, x):
        return torch.cat([x, self.body(x)], 1)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 1, 16))
        self.places = nn.Parameter(torch.randn(1, 17, 16))
        self.norms = nn.ModuleList(nn.LayerNorm(16) for _ in range(2))
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp, self.head = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), nn.Linear(16, 5)

    def forward(self, x):
        x = (
            torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
            + self.places
        )
        heads = self.qkv(self.norms[0](x)).reshape(x.shape[0], 17, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return self.head((x + self.mlp(self.norms[1](x)))[:, 0])


def unit(inputs, outputs, activation, kernel=3, **options):
    return (
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options),
        nn.BatchNorm2d(outputs),
        activation,
    )


def head(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, 5)


ARCHITECTURES = {
    "resnet": lambda: nn.Sequential(
        *unit(3, 8, nn.ReLU()),
        nn.MaxPool2d(3, 2, 1),
        Residual(*unit(8, 8, nn.ReLU()), *unit(8, 8, nn.Identity())),
        nn.ReLU(),
        *head(8),
    ),
    "mobilenet": lambda: nn.Sequential(
        *unit(3, 8, nn.Hardswish(), stride=2),
        Residual(
            *unit(8, 16, nn.ReLU6(), 1),
            *unit(16, 16, nn.ReLU6(), groups=16),
            Gate(nn.Conv2d(16, 16, 1), nn.Hardsigmoid()),
            *unit(16, 8, nn.Identity(), 1),
        ),
        *head(8),
    ),
    "efficientnet": lambda: nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Conv2d(3, 8, 3, 2),
        nn.SiLU(),
        *unit(8, 8, nn.SiLU(), 5, groups=8),
        Gate(nn.Conv2d(8, 8, 1), nn.Sigmoid()),
        *head(8),
    ),
    "densenet": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 3),
        Dense(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1)),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.AvgPool2d(2),
        *head(12),
    ),
    "vit": Transformer,
}


def exported(name, file, *, dynamo=False, opset=None, fixed_batch=None):
    """Writes a seeded model for 16x16 RGB images, and returns it."""
    torch.manual_seed(0)
    model = ARCHITECTURES[name]()
    for _ in range(30):  # Settles BatchNorm's statistics.
        model(torch.rand(8, 3, 16, 16) * torch.rand(8, 3, 1, 1))
    axes = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example, options = torch.rand(fixed_batch or 2, 3, 16, 16), {} if fixed_batch else axes
        torch.onnx.export(
            model.eval(),
            (example,),
            file,
            input_names=["x"],
            dynamo=dynamo,
            opset_version=opset,
            verbose=False,
            **options,
        )
    return model
