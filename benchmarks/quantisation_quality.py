"""How close MiniLM's sentence embeddings stay to the float model's, after onnxjit's tools and after onnxruntime's.

Needs onnxruntime, onnx-ir, huggingface_hub and tokenizers 1, and torch for onnxruntime's HQQ.
Prints the table of docs/quantization.md.
"""

import argparse
import contextlib
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LENGTH = 32  # onnxruntime's percentile calibration needs batches of one shape

CALIBRATION = """\
The ferry leaves the harbour at seven every morning.
How do I reset the password on my router?
Interest rates rose for the third quarter in a row.
She planted tomatoes and basil along the south wall.
The patient was discharged after two days of observation.
A compiler turns source code into machine instructions.
What a dreadful film; we left before the end.
The treaty was signed in 1648 and ended thirty years of war.
Whisk the eggs with sugar until the mixture is pale.
Our striker scored twice in the last ten minutes.
Heavy snow is expected above 800 metres tonight.
Please find the revised contract attached.
Octopuses can change colour in a fraction of a second.
Is there a pharmacy near the station?
The orchestra rehearsed the second movement again.
Thanks!""".splitlines()

EVALUATION = """\
A man is playing the guitar on a street corner.
My laptop will not wake from sleep after the update.
The central bank left its forecast for inflation unchanged.
Bees find flowers by colour, scent and even electric charge.
Could you move our meeting to Thursday afternoon?
The bridge was closed after engineers found cracks in two piers.
Simmer the lentils for twenty minutes, then add the spinach.
He apologised, but she had already hung up.
Jupiter has more than ninety known moons.
Refunds are issued within five working days.
The novel follows three sisters through a century of upheaval.
Why does bread go stale faster in the fridge?
Take one tablet twice a day with food.
The defendant pleaded not guilty to all charges.
A hash table gives constant-time look-ups on average.
Best hotel we have ever stayed in, and the breakfast was superb.
Glaciers in the Alps have lost much of their volume.
The puppy chewed through another pair of shoes.
Trains to the airport run every fifteen minutes.
Students must submit their essays by noon on Friday.
cheap flights to Lisbon in March
The marathon was won in just over two hours.
Volcanic soil is unusually rich in minerals.
I can't find my keys anywhere.
The museum reopens in spring with a new wing for sculpture.
Solar panels produce less power when they are hot.
Voters queued for hours despite the rain.
Tighten the bolts in a diagonal pattern to 25 newton metres.
Good night.
The choir sang in Latin, German and Welsh.
Two children are building a sandcastle while the tide comes in behind them and their parents read.
Error 404: the requested page was not found.
Rents in the city have doubled within a decade.
Antibiotics do nothing against viral infections.
Who painted the ceiling of the Sistine Chapel?
The company recalled forty thousand cars over faulty brakes.
Every even number above two may be the sum of two primes.
Fog lay over the valley until well after sunrise.
We are hiring a part-time bookkeeper.
The soup was cold and the waiter was rude.
Salmon return to the river in which they hatched.
Back up the database before running the migration.
Her grandmother taught her to knit during the long winter.
The Romans built roads that are still in use.
How many litres are there in a gallon?
The goalkeeper was sent off for handling outside the box.
Sleep helps the brain to store new memories.
This jacket is waterproof but not very warm.""".splitlines()

Feed = dict[str, np.ndarray]


def feeds_of(tokenizer: CompiledTokenizer, sentences: list[str]) -> list[Feed]:
    """One sentence a batch, since dynamic quantisation makes a result depend on the rest of its batch."""
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    encodings = [tokenizer.encode(sentence, padding=None) for sentence in sentences]
    return [{name: padded(getattr(encoding, field)) for name, field in fields.items()} for encoding in encodings]


def padded(row: list[int]) -> np.ndarray:
    return np.array([row + [0] * (LENGTH - len(row))], np.int64)


def embed(runtime: ModuleType, path: Path, feeds: list[Feed]) -> np.ndarray:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without this, onnxruntime's 8-bit products saturate on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = runtime.InferenceSession(str(path), options)
    sums = np.concatenate([feed["attention_mask"] @ session.run(None, feed)[0][0] for feed in feeds])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def dynamic(tools: Any, source: Path, result: Path, **settings: Any) -> None:
    tools.quantize_dynamic(source, result, **settings)


def static(
    tools: Any, source: Path, result: Path, feeds: list[Feed], method: str, form: str = "QDQ", **settings: Any
) -> None:
    batches = iter(feeds)

    class Reader(tools.CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(batches, None)

    calibration, activations = tools.CalibrationMethod[method], tools.QuantType.QUInt8
    tools.quantize_static(
        source,
        result,
        Reader(),
        quant_format=tools.QuantFormat[form],
        per_channel=True,
        activation_type=activations,
        calibrate_method=calibration,
        **settings,
    )


def four_bits(tools: Any, source: Path, result: Path, algorithm: str = "", **settings: Any) -> None:
    module = importlib.import_module(f"{tools.__name__}.matmul_nbits_quantizer")
    config = getattr(module, f"{algorithm}WeightOnlyQuantConfig")() if algorithm else None
    quantiser = module.MatMulNBitsQuantizer(str(source), algo_config=config, **settings)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result))


def half(tools: Any, source: Path, result: Path) -> None:
    module = importlib.import_module(f"{tools.__name__.partition('.')[0]}.transformers.float16")
    onnx.save(module.convert_float_to_float16(onnx.load(source), keep_io_types=True), result)


def recipes(calibration: list[Feed]) -> dict[str, Callable[[Any, Path, Path], None]]:
    methods = ("MinMax", "Percentile", "Entropy")
    min_max, percentile, entropy = (partial(static, feeds=calibration, method=name) for name in methods)
    return {
        "dynamic": dynamic,
        "dynamic, per channel": partial(dynamic, per_channel=True),
        "static, min-max": min_max,
        "static, percentile": percentile,
        "static, min-max, MatMul only": partial(min_max, op_types_to_quantize=["MatMul"]),
        "static, percentile, MatMul only": partial(percentile, op_types_to_quantize=["MatMul"]),
        "static, entropy, MatMul only": partial(entropy, op_types_to_quantize=["MatMul"]),
        "static, QOperator, MatMul only": partial(min_max, op_types_to_quantize=["MatMul"], form="QOperator"),
        "4-bit, blocks of 32": partial(four_bits, block_size=32),
        "4-bit, blocks of 32, symmetric": partial(four_bits, block_size=32, is_symmetric=True),
        "4-bit, blocks of 128": partial(four_bits, block_size=128),
        "4-bit, blocks of 128, symmetric": partial(four_bits, block_size=128, is_symmetric=True),
        "4-bit, blocks of 128, HQQ": partial(four_bits, algorithm="HQQ"),
        "float16": half,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run only the rows whose name has this text")
    parser.add_argument("--runtime", choices=["onnxjit", "onnxruntime"], default="onnxjit", help="what runs the models")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.disable(logging.WARNING)
    runtime = importlib.import_module(arguments.runtime)

    source = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    # onnxruntime's static tool writes an invalid model from the file's own opset 11.
    original = onnx.version_converter.convert_version(onnx.load(source), 13)
    evaluation = feeds_of(tokenizer, EVALUATION)
    exact = embed(runtime, source, evaluation)

    print("| Settings | onnxjit: mean | worst | MB | onnxruntime: mean | worst | MB |\n|---|" + "--:|" * 6)
    for name, recipe in recipes(feeds_of(tokenizer, CALIBRATION)).items():
        if arguments.only not in name:
            continue
        cells = [name]
        for package in ("onnxjit", "onnxruntime"):
            # onnxruntime's tools print as they go, and write scratch files beside their input.
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                copy, result = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
                onnx.save(original, copy)
                try:
                    recipe(importlib.import_module(f"{package}.quantization"), copy, result)
                except ValueError as error:
                    print(f"{package} fails on {name}: {error}")
                    cells += ["fails", "", ""]
                    continue
                cosines = (embed(runtime, result, evaluation) * exact).sum(axis=1)
                cells += [f"{cosines.mean():.4f}", f"{cosines.min():.4f}", f"{result.stat().st_size / 1e6:.1f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
