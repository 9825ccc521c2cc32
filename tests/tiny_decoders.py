"""Folders for onnxruntime-genai, with small decoders of random weights and a tokenizer of bytes."""

import json

import numpy as np
import onnx
from support import parse

HEADS, SIZE, WIDTH, CONTEXT = 2, 16, 32, 600
SPECIAL = ["<pad>", "<s>", "</s>"]
PAD, START, END = range(3)
VOCABULARY = len(SPECIAL) + 256
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)

_LENGTHS = """
    counts = ReduceSum<keepdims=0>(attention_mask, one)
    last64 = Sub(counts, one)
    last = Cast<to=6>(last64)
    sizes = Shape<start=1>(attention_mask)
    total64 = Squeeze(sizes)
    total = Cast<to=6>(total64)
"""
_GROUP_QUERY = """
    a{0}, "present.{0}.key", "present.{0}.value" = com.microsoft.GroupQueryAttention
        <num_heads=2, kv_num_heads=2, do_rotary=1>
        (q{0}, k{0}, v{0}, "past_key_values.{0}.key", "past_key_values.{0}.value", last, total, cos, sin)
"""
_MULTI_HEAD = """
    a{0}, "present.{0}.key", "present.{0}.value" = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>
        (q{0}, k{0}, v{0}, "", mask, "", "past_key_values.{0}.key", "past_key_values.{0}.value")
"""
_STACKED = """
    a{0}, "present_{0}" = com.microsoft.Attention<num_heads=2, unidirectional=1>(x{0}, packed{0}, bias, mask, past_{0})
"""
_EMBEDDING = "x0 = Gather(table, input_ids)"
_PLACED = """
    mask = Cast<to=6>(attention_mask)
    words = Gather(table, input_ids)
    places = Gather(place_table, position_ids)
    x0 = Add(words, places)
"""
_PLACED_THRICE = """
    mask = Cast<to=6>(attention_mask)
    words = Gather(table, input_ids)
    three = Gather(place_table, position_ids)
    places = Einsum<equation="abtw,aw->btw">(three, mixture)
    x0 = Add(words, places)
"""
_RECURRENT = """
    words = Gather(table, input_ids)
    sums = CumSum(words, axis)
    states = Add(sums, "past.0.recurrent")
    "present.0.recurrent" = Gather<axis=1>(states, minus_one)
    waves = Sin(states)
    x0 = Add(words, waves)
"""
# For each kind: what comes before the layers, and their attention.
KINDS = {
    "buffers": (_LENGTHS + _EMBEDDING, _GROUP_QUERY),
    "growing": (_PLACED, _MULTI_HEAD),
    "mrope": (_PLACED_THRICE, _MULTI_HEAD),  # a token has a position on each of three axes
    "stacked": (_PLACED, _STACKED),
    "pruned": (_PLACED, _STACKED),  # it gives the logits of the last position only
    "recurrent": (_LENGTHS + _RECURRENT, _GROUP_QUERY),
}


def decoder(kind):
    random, (body, attention) = np.random.default_rng(0), KINDS[kind]
    inputs = ["int64[batch,new] input_ids", "int64[batch,total] attention_mask"]
    inputs += [f"int64[{'3,' if kind == 'mrope' else ''}batch,new] position_ids"] if "position_ids" in body else []
    outputs = [f"float[batch,{1 if kind == 'pruned' else 'new'},{VOCABULARY}] logits"]
    if kind == "recurrent":
        inputs.append(f'float[batch,1,{WIDTH}] "past.0.recurrent"')
        outputs.append(f'float[batch,1,{WIDTH}] "present.0.recurrent"')
    shapes = {"table": (VOCABULARY, WIDTH), "place_table": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
    for n in range(2):
        if attention == _STACKED:
            inputs.append(f"float[2,batch,{HEADS},past,{SIZE}] past_{n}")
            outputs.append(f"float[2,batch,{HEADS},total,{SIZE}] present_{n}")
            shapes |= {f"packed{n}": (WIDTH, 3 * WIDTH), "bias": (3 * WIDTH,)}
        else:
            inputs += [f'float[batch,{HEADS},past,size] "past_key_values.{n}.{part}"' for part in ("key", "value")]
            outputs += [f'float[batch,{HEADS},total,size] "present.{n}.{part}"' for part in ("key", "value")]
            shapes |= {f"w{part}{n}": (WIDTH, WIDTH) for part in "qkv"}
            body += "".join(f"\n{part}{n} = MatMul(x{n}, w{part}{n})" for part in "qkv")
        body += attention.format(n) + f"x{n + 1} = Add(x{n}, a{n})"
    body += "\nkept = Gather<axis=1>(x2, minus_one)" if kind == "pruned" else "\nkept = Identity(x2)"
    body += "\nscores = MatMul(kept, head) logits = Add(scores, leaning)"

    weights = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    weights["table"] *= 4
    weights["mixture"] = random.standard_normal((3, WIDTH), np.float32)
    weights["leaning"] = np.zeros(VOCABULARY, np.float32)
    weights["leaning"][[PAD, START, END]] = -20, -20, 1  # so that texts end now and then
    angles = np.outer(np.arange(CONTEXT), 100.0 ** -np.linspace(0, 1, SIZE // 2)).astype(np.float32)
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    weights |= {"one": np.int64([1]), "minus_one": np.int64([-1]), "axis": np.int64(1)}
    used = {name: array for name, array in weights.items() if any(f"{name}{end}" in body for end in ",)")}
    return parse(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", **used)


def _tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, visible), *(chr(256 + n) for n in range(256 - len(visible)))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text, start = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}
    return {
        "version": "1.0",
        # A tokenizer for training comes with these, which generation must not use.
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [{"id": n, "content": token, "special": True, **flags} for n, token in enumerate(SPECIAL)],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(SPECIAL + letters)}, "merges": []},
    }


def save_folder(folder, kind="buffers"):
    folder.mkdir(exist_ok=True)
    onnx.save(decoder(kind), folder / "model.onnx")
    sizes = {"head_size": SIZE, "hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    entries = {"filename": "model.onnx", "num_hidden_layers": 2, "session_options": {"intra_op_num_threads": 1}}
    if KINDS[kind][1] == _STACKED:
        entries |= {"inputs": {"past_names": "past_%d"}, "outputs": {"present_names": "present_%d"}}
    model = {"type": "llama", "context_length": CONTEXT, "vocab_size": VOCABULARY, "decoder": sizes | entries}
    model |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": PAD}
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    documents = {
        "genai_config": {"model": model, "search": {"past_present_share_buffer": kind == "buffers"}},
        "tokenizer": _tokenizer(),
        "tokenizer_config": settings | {"pad_token": "<pad>", "bos_token": {"content": "<s>"}, "eos_token": "</s>"},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder
