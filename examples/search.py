"""Semantic search: rank a few sentences by how near their meaning is to a query.

python examples/search.py "how do I bake bread?"
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import onnxjit as ort

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Knead the dough, let it rise overnight and put it in a hot oven.",
    "Clearing old caches and adding memory will speed up a sluggish laptop.",
    "The central bank raised interest rates to curb inflation.",
    "A total eclipse happens when the Moon passes in front of the Sun.",
    "Puppies need short walks and plenty of sleep.",
    "The night train to Vienna leaves from platform four.",
    "A compiler turns source code into machine instructions.",
    "She scored the winning goal in the last minute of the final.",
]


def embed(session: ort.InferenceSession, tokenizer: CompiledTokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the mean of its tokens' vectors."""
    encodings = [tokenizer.encode(text) for text in texts]  # this tokenizer pads them all to one length
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (tokens,) = session.run(["last_hidden_state"], feed)
    sums = (tokens * mask[..., np.newaxis]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank a few sentences by how near their meaning is to a query.")
    parser.add_argument("query", nargs="?", default="Why is my computer so slow?")
    query = parser.parse_args().query

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    session = ort.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    vectors = embed(session, tokenizer, [query, *SENTENCES])

    print(query)
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
