"""`onnxjit chat`."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from onnxjit import genai
from onnxjit.cli import display, options


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("messages", nargs=-1)
@click.option("--system", metavar="TEXT", help="A system prompt, in place of the template's own.")
@click.option("--max-tokens", type=click.IntRange(1), default=1024, help="The longest reply.")
@click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token. [default: the folder's]")
@click.option("--seed", type=click.IntRange(0), help="For sampling.")
@options.threads_option
@options.provider_option
def chat(
    folder: Path,
    messages: tuple[str, ...],
    system: str | None,
    max_tokens: int,
    temperature: float | None,
    seed: int | None,
    threads: int,
    providers: tuple[str, ...],
) -> None:
    """Talk to a language model, in a FOLDER that has a genai_config.json.

    Each of MESSAGES is a turn. Without any, each line of standard input is.
    """
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    config.clear_providers()
    for name, given in map(options.parse_provider, providers):
        config.append_provider(name)
        for key, value in given.items():
            config.set_provider_option(name, key, value)
    with display.progress("Loading"):
        model = genai.Model(config)
    params = genai.GeneratorParams(model)
    params.set_search_options(batch_size=1, num_beams=1, num_return_sequences=1)
    if temperature is not None:
        params.set_search_options(do_sample=True, temperature=temperature)
    if seed is not None:
        params.set_search_options(random_seed=seed)

    conversation = _Conversation(model, params, system)
    for message in messages or _typed_messages():
        with display.progress("Reading"):
            conversation.say(message)
        times = []
        for text in conversation.reply(max_tokens):
            click.echo(_shown(text), nl=False)
            times.append(time.perf_counter())
        click.echo()
        if len(times) > 1:
            # The median leaves out the step that compiles.
            rate = 1 / statistics.median(end - start for start, end in itertools.pairwise(times))
            display.note(f"{len(times)} tokens, {rate:.1f} a second")


class _Conversation:
    def __init__(self, model: genai.Model, params: genai.GeneratorParams, system: str | None) -> None:
        self._tokenizer, self._generator = genai.Tokenizer(model), genai.Generator(model, params)
        self._max_length = params.get_search_options()["max_length"]
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def say(self, message: str) -> None:
        """A template may rewrite earlier turns, as to drop their reasoning, so the cache keeps what still agrees."""
        self._messages.append({"role": "user", "content": message})
        tokens = self._tokenizer.encode(self._tokenizer.apply_chat_template(json.dumps(self._messages))).tolist()
        if len(tokens) >= self._max_length:
            raise click.ClickException(f"the conversation no longer fits in {self._max_length} tokens")
        pairs = list(zip(tokens[:-1], self._generator.get_sequence(0), strict=False))
        kept = next((position for position, (new, old) in enumerate(pairs) if new != old), len(pairs))
        self._generator.rewind_to(kept)
        self._generator.append_tokens(tokens[kept:])

    def reply(self, max_tokens: int) -> Iterator[str]:
        """The text of each token, as soon as it is chosen."""
        generator, stream = self._generator, self._tokenizer.create_stream()
        pieces: list[str] = []
        start = generator.token_count()
        while not generator.is_done() and len(pieces) < max_tokens:
            generator.generate_next_token()
            if generator.token_count() > start + len(pieces):  # or else it was the token that ends a reply
                text = stream.decode(generator.get_next_tokens()[0])
                pieces.append(text if pieces else text.removeprefix(" "))
                yield pieces[-1]
        self._messages.append({"role": "assistant", "content": "".join(pieces)})


def _typed_messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        display.note("type a message, or end the input to stop")
    while True:
        click.echo("> " if is_typed else "", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _shown(text: str) -> str:
    return "".join(letter if letter in "\n\t" else display.printable(letter) for letter in text)
