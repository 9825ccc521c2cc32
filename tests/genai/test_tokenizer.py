import json
import sys

import onnxruntime_genai as theirs
import pytest
from tiny_decoders import END, PAD, START, save_folder

from onnxjit import genai as ours

TEXT = " Naïve 猫 😀\n"
MESSAGES = json.dumps([{"role": "system", "content": "<é>"}, {"role": "user", "content": "Hi"}])
either_package = pytest.mark.parametrize("package", [ours, theirs])


@pytest.fixture
def tokenizer(folders):
    return ours.Tokenizer(folders())


def test_tokens_are_those_of_onnxruntime_genai(tokenizer, models):
    oracle = theirs.Tokenizer(models(theirs))
    for adds in "false", "true":
        assert tokenizer.encode(f"{TEXT}</s>").tolist() == oracle.encode(f"{TEXT}</s>").tolist()
        for each in tokenizer, oracle:
            each.update_options(add_special_tokens=adds)
    assert tokenizer.encode("a").tolist() == oracle.encode("a").tolist() == [START, tokenizer.to_token_id("a")]


@either_package
def test_decoding(package, models):
    tokenizer = package.Tokenizer(models(package))
    tokens, stream = tokenizer.encode(f"<s>{TEXT}</s>"), tokenizer.create_stream()
    assert tokenizer.decode(tokens) == "".join(map(stream.decode, tokens)) == TEXT
    tokenizer.update_options(skip_special_tokens=False)
    stream = tokenizer.create_stream()
    assert tokenizer.decode(tokens) == "".join(map(stream.decode, tokens)) == f"<s>{TEXT}</s>"
    assert (tokenizer.bos_token_id, *tokenizer.eos_token_ids, tokenizer.pad_token_id) == (START, END, PAD)


@either_package
def test_batches(package, models):
    tokenizer = package.Tokenizer(models(package))
    batch = tokenizer.encode_batch(["a", "abc"])
    assert batch.shape() == [2, 3] and batch.as_numpy()[0].tolist() == [tokenizer.to_token_id("a"), PAD, PAD]
    assert tokenizer.decode_batch(batch) == ["a", "abc"]


def test_a_stream_keeps_its_first_space_and_outlives_stray_bytes(tmp_path):
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    steps += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    model = {"type": "BPE", "byte_fallback": True, "vocab": {x: n for n, x in enumerate(pieces)}, "merges": ["▁ a"]}
    document = {
        "version": "1.0",
        "added_tokens": [],
        "model": model,
        "decoder": {"type": "Sequence", "decoders": steps},
    }
    (save_folder(tmp_path) / "tokenizer.json").write_text(json.dumps(document))
    stream = ours.Tokenizer(tmp_path).create_stream()
    tokens = map(pieces.index, ["▁a", "<0xC3>", "<0xA9>", "<0x0A>", "<0xC3>", "▁a", "a"])
    assert [*map(stream.decode, tokens)] == [" a", "", "é", "\n", "", "\ufffd a", "a"]


def test_tokens_outside_the_vocabulary_have_no_text(tokenizer):
    tokens, stream = [-1, 9999, tokenizer.to_token_id("a")], tokenizer.create_stream()
    assert tokenizer.decode(tokens) == "".join(map(stream.decode, tokens)) == "a"
    assert tokenizer.to_token_id("no such token") == -1


@either_package
def test_chat_templates(package, models):
    apply = package.Tokenizer(models(package)).apply_chat_template
    assert apply(MESSAGES, add_generation_prompt=False) == "<s>system:<é></s><s>user:Hi</s>"
    assert apply(messages=MESSAGES).endswith("</s><s>assistant:")
    template = "{{ bos_token }}{{ messages[0] | tojson }}{{ tools | length }}{{ eos_token }}"
    tools = json.dumps([{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}])
    assert apply(MESSAGES, template_str=template, tools=tools) == '<s>{"role": "system", "content": "<é>"}1</s>'
    with pytest.raises(RuntimeError, match="no system"):
        apply(MESSAGES, template_str="{{ raise_exception('no system') }}")


def test_templates_have_the_language_of_transformers(tokenizer):
    template = """
        {% for m in messages %}
            {% generation %}
        {{ m.role }}{{ strftime_now("%Y") | length }}{{ 2 ** 3 * 2 }}
            {% endgeneration %}
            {% break %}
        {% endfor %}"""
    assert tokenizer.apply_chat_template(MESSAGES, template_str=template) == "\n        system416\n"


def test_content_may_come_in_parts_of_text(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert "user:ab<" in tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": parts}]))
    with pytest.raises(NotImplementedError, match="'image_url' needs images"):
        tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": [{"type": "image_url"}]}]))


def test_where_a_template_comes_from(tmp_path):
    def applied(settings, **keywords):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return ours.Tokenizer(tmp_path).apply_chat_template("[]", **keywords)

    save_folder(tmp_path)
    named = {"chat_template": [{"name": name, "template": name} for name in ("tool_use", "default")]}
    assert (applied(named), applied(named, tools="[{}]")) == ("default", "tool_use")
    with pytest.raises(RuntimeError, match="no chat template"):
        applied({})
    (tmp_path / "chat_template.jinja").write_text("file")
    assert applied(named) == "file"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
        ("{{ 'a' * 10 ** 8 }}", "steps"),
        ("{{ 9 ** 9999999 }}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox(tokenizer, template, message):
    with pytest.raises(RuntimeError, match=f"chat template failed: .*{message}"):
        tokenizer.apply_chat_template(MESSAGES, template_str=template)


def test_failures_name_their_cause(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match=r"cannot read .*genai_config\.json"):
        ours.Tokenizer(tmp_path)
    with pytest.raises(RuntimeError, match="messages is not JSON"):
        ours.Tokenizer(save_folder(tmp_path)).apply_chat_template("Hi")
    with pytest.raises(RuntimeError, match="surrogate"):
        ours.Tokenizer(tmp_path).encode("\udc80")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(RuntimeError, match=r"cannot read .*tokenizer\.json"):
        ours.Tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(RuntimeError, match=r"onnxjit\[genai\]"):
        ours.Tokenizer(tmp_path)
