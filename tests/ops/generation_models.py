"""Tiny transformers of one layer, with the inputs and outputs that the generation operators expect of subgraphs."""

import numpy as np
from onnx import helper
from support import parse, single_node

VOCABULARY, EOS, PAD, START = 24, 2, 0, 1
_HEADS = "<num_heads = 2>"


def _graph(text, dtype, vocabulary=VOCABULARY):
    rng = np.random.default_rng(0)
    shapes = {"words": (vocabulary, 8), "places": (40, 8), "qkv": (8, 24), "bias": (24,), "head": (8, vocabulary)}
    weights = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    weights["qkv"] /= 2
    # Sequences end now and then.
    weights["favour"] = (3 * (np.arange(vocabulary) == EOS)).astype(dtype)
    used = {name: array for name, array in weights.items() if f"{name}," in text or f"{name})" in text}
    return parse(text.replace("real", "float16" if dtype == np.float16 else "float"), **used).graph


def _head(vocabulary):
    return f"real[b,s,{vocabulary}] logits", "sum = Add(x, y) raw = MatMul(sum, head) logits = Add(raw, favour)"


def gpt(dtype=np.float32, *, shares_buffer=False):
    logits, head = _head(VOCABULARY)
    extra, used = (", int32[1] past_sequence_length", ", , past_sequence_length") if shares_buffer else ("", "")
    return _graph(
        f"""(int32[b,s] input_ids, int32[b,s] position_ids, int32[b,t] attention_mask, real[2,b,2,p,4] past_0{extra})
            => ({logits}, real[2,b,2,t,4] present_0) {{
            word = Gather(words, input_ids) place = Gather(places, position_ids) x = Add(word, place)
            y, present_0 = com.microsoft.Attention
                <num_heads = 2, unidirectional = 1, past_present_share_buffer = {int(shares_buffer)}>
                (x, qkv, bias, attention_mask, past_0{used})
            {head}
        }}""",
        dtype,
    )


def _caches(tense, kind, length):
    return ", ".join(f"real[b,2,{length},4] {tense}_{part}_{kind}_0" for part in ("key", "value"))


def _projected(source, names):
    return f"all_{source} = MatMul({source}, qkv) {names} = Split<axis = 2, num_outputs = 3>(all_{source})"


def _in_heads(source, result):
    return f"""split_{source} = Constant<value_ints = [0, 0, 2, 4]>() heads_{source} = Reshape({source}, split_{source})
        {result} = Transpose<perm = [0, 2, 1, 3]>(heads_{source})"""


def encoder(*, is_whisper=False, first_step=True, vocabulary=VOCABULARY):
    inputs = "real[b,e,8] encoder_input_ids"
    body, mask = "encoder_hidden_states = Tanh(encoder_input_ids)", ""
    if not is_whisper:
        inputs = "int32[b,e] encoder_input_ids, int32[b,e] encoder_attention_mask"
        body, mask = "encoder_hidden_states = Gather(words, encoder_input_ids)", ", , encoder_attention_mask"
    body += f""" {_projected("encoder_hidden_states", "unused, ek, ev")}
        {_in_heads("ek", "present_key_cross_0")} {_in_heads("ev", "present_value_cross_0")}"""
    outputs = _caches("present", "cross", "e")
    if first_step:
        logits, head = _head(vocabulary)
        inputs += ", int32[b,s] decoder_input_ids"
        outputs = f"{logits}, real[b,e,8] encoder_hidden_states, {_caches('present', 'self', 's')}, {outputs}"
        body += f""" word = Gather(words, decoder_input_ids) {_projected("word", "q, k, v")}
            {_in_heads("k", "present_key_self_0")} {_in_heads("v", "present_value_self_0")}
            x = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v)
            y = com.microsoft.MultiHeadAttention{_HEADS}(x, ek, ev{mask}) {head}"""
    return _graph(f"({inputs}) => ({outputs}) {{ {body} }}", np.float32, vocabulary)


def decoder(*, is_whisper=False, context="", shares_buffer=False, vocabulary=VOCABULARY):
    """`context` declares the inputs that come between the tokens and the caches."""
    logits, head = _head(vocabulary)
    pasts = "past_key_self_0, past_value_self_0"
    extras, attend = "", f"MultiHeadAttention{_HEADS}(q, k, v, , , , {pasts})"
    if shares_buffer:
        extras = ", int32[1] past_sequence_length, int32[1] beam_width, int32[n,w,m] cache_indirection"
        attend = f"""DecoderMaskedMultiHeadAttention<num_heads = 2, past_present_share_buffer = 1>
            (q, k, v, , , {pasts}, past_sequence_length, beam_width, cache_indirection)"""
    mask = "" if is_whisper else ", , encoder_attention_mask"
    return _graph(
        f"""(int32[b,1] input_ids, {context} {_caches("past", "self", "p")}, {_caches("past", "cross", "e")}{extras})
            => ({logits}, {_caches("present", "self", "t")}) {{
            word = Gather(words, input_ids) {_projected("word", "q, k, v")}
            x, present_key_self_0, present_value_self_0 = com.microsoft.{attend}
            y = com.microsoft.MultiHeadAttention{_HEADS}(x, past_key_cross_0, past_value_cross_0{mask}) {head}
        }}""",
        np.float32,
        vocabulary,
    )


def search(op, inputs, outputs=1, **attributes):
    """The model, and its feeds. Plain numbers become vectors of one element."""
    types = {int: np.int32, float: np.float32}
    feeds = {name: np.array([x], types[type(x)]) if type(x) in types else x for name, x in inputs.items()}
    model = single_node(
        f"com.microsoft.{op}", feeds, outputs, **{"eos_token_id": EOS, "pad_token_id": PAD} | attributes
    )
    model.opset_import[0].CopyFrom(helper.make_opsetid("", 21))
    return model, feeds
