"""Writes a folder for `onnxjit chat`: SmolLM2-135M-Instruct, downloaded (270 MB) and quantised to 4 bits.

pip install "onnxjit[examples]"
python examples/smollm.py smollm
onnxjit chat smollm
"""

import argparse
import json
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download
from llama_graph import EMBEDDING, HEAD, Decoder, read_safetensors

from onnxjit.quantization import quantize_weights
from onnxjit.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_model(config: dict, path: Path) -> None:
    model = Decoder(config, read_safetensors(hf_hub_download(REPOSITORY, "model.safetensors"))).build()
    layers = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4, nodes_to_exclude=[EMBEDDING, HEAD])
    layers.process()
    # The table of tokens decides every logit directly, so it keeps 8 bits.
    rest = {"bits": 8, "is_symmetric": True, "op_types_to_quantize": ["Gather", "MatMul"]}
    quantize_weights(layers.model.model, path, block_size=32, accuracy_level=4, **rest)


def genai_config(config: dict) -> dict:
    """The graph's inputs and outputs have the usual names, so they need no entries."""
    decoder = {key: config[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")}
    decoder |= {"filename": "model.onnx", "num_key_value_heads": config["num_key_value_heads"]}
    decoder |= {"head_size": config["hidden_size"] // config["num_attention_heads"]}
    model = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id", "vocab_size")}
    model |= {"type": config["model_type"], "context_length": config["max_position_embeddings"], "decoder": decoder}
    return {"model": model, "search": {"do_sample": True, "temperature": 0.2, "past_present_share_buffer": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    save_model(config, folder / "model.onnx")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
    (folder / "genai_config.json").write_text(json.dumps(genai_config(config), indent=2))
    print(f"Now run: onnxjit chat {folder}")


if __name__ == "__main__":
    main()
