"""Exporting trained networks from their checkpoints: python networks.py FUNCTION DESTINATION"""

import importlib.resources
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import torch
import transformers
from onnxruntime import quantization


def _from_torch(module: torch.nn.Module, shape: list[int], destination: Path, **options: object) -> None:
    torch.onnx.export(module.eval(), (torch.zeros(shape),), destination, external_data=False, **options)


def resnet50(destination: Path) -> None:
    module = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    _from_torch(module, [2, 3, 224, 224], destination, input_names=["x"], dynamic_shapes=[{0: "batch"}])


def resnet50_qdq(destination: Path) -> None:
    rng = np.random.default_rng(0)
    samples = ({"x": rng.standard_normal((1, 3, 224, 224), np.float32)} for _ in range(4))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    with tempfile.TemporaryDirectory() as scratch:
        resnet50(original := Path(scratch, "model.onnx"))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(original, destination, reader, per_channel=True, activation_type=unsigned)


def whisper_encoder(destination: Path) -> None:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").get_encoder()
    _from_torch(encoder, [1, 80, 3000], destination, input_names=["x"])


def smollm_int4(destination: Path) -> None:
    checkpoint = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct")
    builder = importlib.resources.files("onnxruntime_genai") / "models" / "builder.py"
    with tempfile.TemporaryDirectory() as scratch:
        options = {"input": checkpoint, "output": destination.parent, "cache_dir": scratch}
        options |= {"precision": "int4", "execution_provider": "cpu", "extra_options": "hf_token=false"}
        flags = [f"--{name}={value}" for name, value in options.items()]
        subprocess.run([sys.executable, str(builder), *flags], check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
