"""Chat with SmolLM2-135M-Instruct. The first start downloads it (270 MB) and quantises it to 4 bits.

pip install onnxjit huggingface_hub "tokenizers>=1"
python examples/chat.py
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import onnxjit

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"


def quantised_model(config: dict) -> Path:
    path = cached_assets_path("onnxjit", REPOSITORY) / "model.onnx"
    if not path.exists():
        from llama_graph import EMBEDDING, HEAD, Decoder, read_safetensors

        from onnxjit.quantization import quantize_weights
        from onnxjit.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        print(f"Building {path}", file=sys.stderr)
        model = Decoder(config, read_safetensors(hf_hub_download(REPOSITORY, "model.safetensors"))).build()
        layers = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4, nodes_to_exclude=[EMBEDDING, HEAD])
        layers.process()
        # The table of tokens decides every logit directly, so it keeps 8 bits.
        rest = {"bits": 8, "is_symmetric": True, "op_types_to_quantize": ["Gather", "MatMul"]}
        quantize_weights(layers.model.model, path, block_size=32, accuracy_level=4, **rest)
    return path


class Chat:
    """A conversation. The model's cache holds all of it, so each step feeds only the tokens that are new."""

    def __init__(self, model: Path, config: dict, tokenizer: CompiledTokenizer) -> None:
        self.session, self.tokenizer = onnxjit.InferenceSession(model), tokenizer
        self.capacity = config["max_position_embeddings"]
        self.inputs = [port.name for port in self.session.get_inputs()]
        head_size = config["hidden_size"] // config["num_attention_heads"]
        empty = np.zeros((1, config["num_key_value_heads"], 0, head_size), np.float32)
        self.cache = {name: empty for name in self.inputs if name.startswith("past_key_values")}
        self.outputs = ["logits", *(name.replace("past_key_values", "present") for name in self.cache)]
        self.length = 0
        self.unseen = self.encode(f"{START}system\n{SYSTEM_PROMPT}{END}\n")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def reply(self, message: str, max_tokens: int, temperature: float, random: np.random.Generator) -> Iterator[str]:
        """The text of each token, as soon as it is chosen."""
        self.unseen += self.encode(f"{START}user\n{message}{END}\n{START}assistant\n")
        room = self.capacity - self.length - len(self.unseen)
        if room <= 0:
            sys.exit(f"The conversation no longer fits the model's {self.capacity} tokens.")
        stream, end = self.tokenizer.decode_stream(), self.tokenizer.token_to_id(END)
        for _ in range(min(max_tokens, room)):
            logits = self.step()
            # The largest logit under Gumbel noise is a sample from the softmax.
            token = int(np.argmax(logits + temperature * random.gumbel(size=logits.shape) if temperature else logits))
            if token == end:
                break
            self.unseen.append(token)
            yield stream.step(token) or ""
        self.unseen += self.encode(f"{END}\n")

    def step(self) -> np.ndarray:
        """Add the unseen tokens to the cache, and return the logits of the next."""
        total = self.length + len(self.unseen)
        available = {
            "input_ids": np.array([self.unseen], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.length, total, dtype=np.int64)[None],
            **self.cache,
        }
        logits, *present = self.session.run(self.outputs, {name: available[name] for name in self.inputs})
        self.cache = dict(zip(self.cache, present, strict=True))
        self.length, self.unseen = total, []
        return logits[0, -1]


def typed_messages() -> Iterator[str]:
    print("Type a message, or an empty line to stop.", file=sys.stderr)
    while message := input("> ").strip():
        yield message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("messages", nargs="*", help="what to say, turn by turn; without any, type them")
    parser.add_argument("--model", type=Path, help="another ONNX export of the same model, with a float32 cache")
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest reply")
    parser.add_argument("--temperature", type=float, default=0.2, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    chat = Chat(arguments.model or quantised_model(config), config, tokenizer)
    random = np.random.default_rng(arguments.seed)
    for message in arguments.messages or typed_messages():
        times = []
        for text in chat.reply(message, arguments.max_tokens, arguments.temperature, random):
            print(text, end="", flush=True)
            times.append(time.perf_counter())
        print()
        if len(times) > 1:
            print(f"[{len(times)} tokens, typically {1 / np.median(np.diff(times)):.0f} a second]", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (EOFError, KeyboardInterrupt):
        print()
    except onnxjit.Error as error:
        sys.exit(str(error))
