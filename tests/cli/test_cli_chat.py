import io
import json
import re
from pathlib import Path

import pytest
from tiny_decoders import save_folder

from onnxjit import genai
from onnxjit.cli import display


@pytest.fixture
def folder(cli):
    return save_folder(Path("model"))


def test_a_conversation_is_what_each_turn_gives_from_an_empty_cache(cli, folder, monkeypatch):
    model = genai.Model(folder)
    tokenizer, messages = genai.Tokenizer(model), [{"role": "system", "content": "Be"}]
    for message in "Hi", "Why?":
        messages.append({"role": "user", "content": message})
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages))))
        stream, reply = tokenizer.create_stream(), ""
        for _ in range(12):
            generator.generate_next_token()
            reply += stream.decode(generator.get_next_tokens()[0])
        messages.append({"role": "assistant", "content": reply})

    outcome = cli("chat model Hi Why? --system Be --max-tokens 12")
    expected = "".join(f"{message['content']}\n" for message in messages[2::2])
    assert outcome.status == 0 and display.printable(outcome.out) == display.printable(expected)
    assert re.sub("[\n\t]", "", outcome.out).isprintable()
    assert re.fullmatch(r"(onnxjit: \d+ tokens, [\d.]+ a second\n){2}", outcome.err)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nWhy?\n"))
    assert cli("chat model --system Be --max-tokens 12").out == outcome.out

    samples = [cli(f"chat model Hi --max-tokens 12 --temperature 2 --seed {seed}").out for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_errors_are_one_line(cli, folder):
    assert "genai_config.json" in cli.error("chat elsewhere Hi")
    assert "no longer fits in 600 tokens" in cli.error(f"chat model {'a' * 600}")
