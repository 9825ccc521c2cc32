"""Exporting through TorchScript, which keeps loops, with random weights: python traced.py FUNCTION DESTINATION"""

import sys
from pathlib import Path

import torch
import torchvision
from torch import nn
from torchvision.models import detection


def _export(module: nn.Module, examples: tuple, destination: Path, **open_axes: list[int]) -> None:
    axes = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in open_axes.items()}
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(module.eval(), examples, destination, **options)


def _calibrated(network: nn.Module) -> nn.Module:
    """Without statistics in its batch norms, a random network's activations die away."""
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], network)
    return network


def mobilenet(destination: Path) -> None:
    network = _calibrated(torchvision.models.mobilenet_v3_large())
    _export(network, (torch.randn(1, 3, 224, 224),), destination, x=[0])


def swin(destination: Path) -> None:
    _export(torchvision.models.swin_t(), (torch.randn(1, 3, 224, 224),), destination, x=[0])


def ssdlite(destination: Path) -> None:
    detector = detection.ssdlite320_mobilenet_v3_large(num_classes=21, weights_backbone=None)
    _calibrated(detector.backbone)
    _export(detector, ([torch.rand(3, 300, 400)],), destination, x=[])


def maskrcnn(destination: Path) -> None:
    """On ResNet-18 and small pictures, so that the work after the backbone counts."""
    pyramid = detection.backbone_utils.resnet_fpn_backbone
    backbone = _calibrated(pyramid(backbone_name="resnet18", norm_layer=nn.BatchNorm2d, weights=None))
    limits = {"min_size": 256, "max_size": 320, "rpn_post_nms_top_n_test": 100, "box_detections_per_img": 20}
    detector = detection.MaskRCNN(backbone, num_classes=5, **limits)
    _export(detector, ([torch.rand(3, 300, 400)],), destination, x=[1, 2])


class Elman(nn.Module):
    """A recurrent layer whose loop is written out."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.width, self.from_input, self.from_state = width, nn.Linear(features, width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = torch.zeros(x.shape[1], self.width)
        history: list[torch.Tensor] = []
        for step in range(x.shape[0]):
            state = (self.from_input(x[step]) + self.from_state(state)).tanh()
            history.append(state)
        return torch.stack(history)


def loop_rnn(destination: Path) -> None:
    _export(torch.jit.script(Elman(64, 128)), (torch.zeros(5, 3, 64),), destination, x=[0, 1])


def embedding_bag(destination: Path) -> None:
    examples = torch.tensor([3, 1, 4, 1, 5]), torch.tensor([0, 2])
    _export(nn.EmbeddingBag(20000, 64), examples, destination, ids=[0], offsets=[0])


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](Path(sys.argv[2]))
