"""Generation, against onnxruntime-genai and against the whole text run again with no cache."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai as theirs
import pytest
from support import extensions_library, parse, plain
from tiny_decoders import END, HEADS, KINDS, PAD, SIZE, VOCABULARY, WIDTH, decoder, save_folder

from onnxjit import genai as ours
from onnxjit.api import values
from onnxjit.genai.options import SearchOptions
from onnxjit.genai.sampling import Sampler
from onnxjit.graph.interpreter import interpret
from onnxjit.model.load import load
from onnxjit.model.source import ModelSource

PROMPT = [1, 50, 60, 70, 80, 90]
RAGGED = [PROMPT, [1, 33, 44, PAD, PAD, PAD], [9, PAD, PAD, PAD, PAD, PAD]]


def start(package, model, prompt=PROMPT, **options):
    params = package.GeneratorParams(model)
    params.set_search_options(**{"max_length": 40, **options})
    generator = package.Generator(model, params)
    generator.append_tokens(np.int32(prompt))
    return generator


def generate(generator, steps=1000):
    tokens = []
    while not generator.is_done() and len(tokens) < steps:
        generator.generate_next_token()
        tokens.append(generator.get_next_tokens().tolist())
    return tokens


def force(generator, *tokens):
    generator.get_logits()
    generator.set_logits(np.eye(VOCABULARY, dtype=np.float32)[list(tokens), None])
    generator.generate_next_token()


def uncached_logits(kind, tokens):
    model, count = decoder(kind), len(tokens)
    feed = {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, count), np.int64)}
    feed |= {"position_ids": np.arange(count)[None], "past.0.recurrent": np.zeros((1, 1, WIDTH), np.float32)}
    if kind == "mrope":
        feed["position_ids"] = np.tile(feed["position_ids"], (3, 1, 1))
    empty = np.zeros((2, 1, HEADS, 0, SIZE), np.float32)
    empty = empty if model.graph.input[-1].name == "past_1" else empty[0]
    return plain(model, {port.name: feed.get(port.name, empty) for port in model.graph.input})[0][0]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


def assert_up_to_date(kind, generator):
    assert_close(generator.get_logits()[0, 0], uncached_logits(kind, generator.get_sequence(0))[-1])


@pytest.mark.parametrize("kind", ["buffers", "growing"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_length": 40},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1},
        {"do_sample": True, "temperature": 0},
        {"do_sample": True, "random_seed": 1},
        {"do_sample": True, "random_seed": 2, "top_k": 9, "top_p": 0.7, "temperature": 1.5},
        {"batch_size": 3},
        {"batch_size": 3, "do_sample": True, "random_seed": 3, "max_length": 120},
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 2, "num_return_sequences": 2, "max_length": 150},
        {"num_beams": 4, "length_penalty": 0.2, "early_stopping": False, "max_length": 90},
        {"num_beams": 2, "batch_size": 3},
    ],
    ids=str,
)
def test_searches_give_what_onnxruntime_genai_gives(models, kind, options):
    prompt = RAGGED if "batch_size" in options else PROMPT
    count, results = options.get("batch_size", 1) * options.get("num_return_sequences", 1), []
    for package in ours, theirs:
        generator = start(package, models(package, kind), prompt, **options)
        steps = len(generate(generator))
        results.append([steps, generator.token_count(), *(generator.get_sequence(n).tolist() for n in range(count))])
    assert results[0] == results[1]


@pytest.mark.parametrize("package", [ours, theirs])
def test_the_end_token_is_given_but_not_kept(models, package):
    generator = start(package, models(package))
    force(generator, END)
    assert generator.is_done() and generator.get_next_tokens() == [END]
    assert generator.get_sequence(0).tolist() == PROMPT
    generator.generate_next_token()
    assert generator.get_next_tokens() == [PAD] and generator.token_count() == len(PROMPT)
    generator.append_tokens([7, END])
    assert not generator.is_done() and generator.get_sequence(0).tolist() == [*PROMPT, 7, END]


@pytest.mark.parametrize("package", [ours, theirs])
def test_a_batch_pads_the_sequences_that_have_ended(models, package):
    generator = start(package, models(package), [[4, 5], [6, 7]], batch_size=2)
    for tokens in (END, 10), (11, 12), (13, END):
        assert not generator.is_done()
        force(generator, *tokens)
    assert generator.is_done() and generator.get_next_tokens().tolist() == [PAD, END]
    assert [generator.get_sequence(n).tolist() for n in range(2)] == [[4, 5, END, PAD], [6, 7, 10, 12]]


@pytest.mark.parametrize("package", [ours, theirs])
def test_generation_resumes_after_the_first_token_that_was_rewound(models, package):
    generator = start(package, models(package), min_length=40)
    answer = generate(generator)
    generator.rewind_to(len(PROMPT) - 1)
    assert generator.token_count() == len(PROMPT) - 1
    assert generate(generator) == answer


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_follows_any_order_of_calls(models, kind):
    random, generator = np.random.default_rng(0), start(ours, models(ours, kind), max_length=200, chunk_size=3)
    for _ in range(20):
        generate(generator, random.integers(3))
        if random.random() < 0.4:
            generator.rewind_to(random.integers(generator.token_count() + 1))
        if random.random() < 0.7 or not generator.token_count():
            generator.append_tokens(random.integers(VOCABULARY, size=random.integers(1, 8)))
        assert_up_to_date(kind, generator)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_gives_the_same_in_a_batch_as_alone(models, kind):
    options = {"min_length": 40, "repetition_penalty": 1.2, "chunk_size": 2}
    batch = start(ours, models(ours, kind), RAGGED, batch_size=3, **options)
    together = np.array(generate(batch, 8)).T.tolist()
    for prompt, tokens in zip(RAGGED, together, strict=True):
        alone = start(ours, models(ours, kind), np.trim_zeros(prompt), **options)
        assert np.ravel(generate(alone, 8)).tolist() == tokens
    batch.rewind_to(0)
    batch.append_tokens(ours.Tensor(np.int32(RAGGED[::-1])))
    assert np.array(generate(batch, 8)).T.tolist() == together[::-1]


@pytest.mark.parametrize("kind", ["stacked", "recurrent"])
def test_beams_take_their_states_with_them(models, kind):
    generator = start(ours, models(ours, kind), num_beams=3, min_length=40)
    generate(generator, 6)
    assert_up_to_date(kind, generator)


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_of_every_position_are_there_when_asked_for(models, kind):
    generator = start(ours, models(ours, kind))
    generator.append_tokens([8, 9, 10])
    assert generator.get_input("input_ids").tolist() == [[8, 9, 10]]
    assert_close(generator.get_output("logits")[0], uncached_logits(kind, [*PROMPT, 8, 9, 10])[-3:])
    generate(generator, 2)
    assert_up_to_date(kind, generator)


def test_buffers_grow_with_the_text_and_are_never_copied_by_a_step(models, monkeypatch, compilations):
    generator = start(ours, models(ours), max_length=600, min_length=600)
    generate(generator, 3)
    compilations.clear()
    monkeypatch.setattr(values, "fill", lambda *_: pytest.fail("a cache was copied"))
    capacities = set()
    while generate(generator, 1):
        capacities.add(generator.get_output("present.0.key").shape[2])
    assert capacities == {256, 514, 600} and not compilations
    assert_up_to_date("buffers", generator)


def test_generators_share_a_model_but_no_cache(models):
    expected = [generate(start(ours, models(ours), [first], min_length=40), 9) for first in (5, 6)]
    generators = [start(ours, models(ours), [first], min_length=40) for first in (5, 6)]
    steps = [[generate(generator, 1)[0] for generator in generators] for _ in range(9)]
    assert [*map(list, zip(*steps, strict=True))] == expected


def test_long_rope_starts_the_cache_again_when_its_angles_change(folders, monkeypatch):
    monkeypatch.setitem(ours.decoder._LONG_ROPE_LENGTHS, "llama", 7)
    generator, fed = start(ours, ours.Model(folders()), min_length=40), []
    for _ in range(4):
        generator.generate_next_token()
        fed.append(generator.get_input("input_ids").shape[1])
    assert fed == [6, 1, 8, 1]


def test_a_terminated_generator_can_go_on(models):
    generator = start(ours, models(ours), min_length=40)
    generate(generator, 2)
    generator.set_runtime_option("terminate_session", "1")
    with pytest.raises(RuntimeError, match="Terminated"):
        generator.generate_next_token()
    generator.set_runtime_option("terminate_session", "0")
    assert_up_to_date("buffers", generator)


def test_an_extra_input_and_a_pad_token_outside_the_vocabulary(tmp_path):
    folder, model = save_folder(tmp_path), decoder("buffers")
    leaning = next(tensor for tensor in model.graph.initializer if tensor.name == "leaning")
    model.graph.initializer.remove(leaning)
    model.graph.input.append(onnx.helper.make_tensor_value_info("leaning", onnx.TensorProto.FLOAT, [VOCABULARY]))
    config = ours.Config(folder)
    config.add_model_data("model.onnx", model.SerializeToString())
    config.overlay(json.dumps({"model": {"pad_token_id": 999}, "search": {"batch_size": 2}}))
    model = ours.Model(config)
    generator = ours.Generator(model, ours.GeneratorParams(model))
    with pytest.raises(RuntimeError, match="'leaning'"):
        generator.append_tokens([[5, 6], [7, 999]])
    generator.set_model_input("leaning", 100 * np.eye(VOCABULARY, dtype=np.float32)[77])
    assert generate(generator, 2) == [[77, 77]] * 2


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [(0, 1, [1, 4, 2, 3]), (3, 0, [0, 4, 2, 3]), (0, 0.8, [0, 4, 2, 3]), (3, 0.75, [0, 4, 0, 3]), (0, 0, [0, 1, 0, 0])],
)
def test_samples_follow_the_probabilities(top_k, top_p, expected):
    sampler = Sampler(SearchOptions(do_sample=True, top_k=top_k, top_p=top_p, temperature=2, random_seed=0))
    logits = np.float32([*(2 * np.log([1, 4, 2, 3])), -np.inf])
    shares = np.bincount([sampler.choose(logits) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, np.divide([*expected, 0], sum(expected)), atol=0.03)


@pytest.mark.parametrize(
    ("head", "narrowed"),
    [
        ("t = Transpose(tied) p = MatMul(x, t) s = Div(p, cap) h = Tanh(s) logits = Mul(h, cap)", 4),
        ("p = MatMul(x, w) logits = Add(p, by_position)", 0),
        ("c = CumSum(x, axis) logits = MatMul(c, w)", 1),
        ("p = MatMul(x, w) logits = Add(p, p)", 1),
    ],
)
def test_positions_are_picked_as_early_as_they_can_be(head, narrowed):
    random = np.random.default_rng(0)
    w, by_position, x = (random.standard_normal(shape, np.float32) for shape in [(4, 7), (3, 7), (2, 3, 4)])
    weights = {"w": w, "tied": w.T, "cap": np.float32(3), "by_position": by_position, "axis": np.int64(1)}
    model = parse(f"(float[2,3,4] x) => (logits) {{ {head} }}", **weights)
    graph = load(ModelSource(model.SerializeToString()), logits="logits").graph
    assert [node.op for node in reversed(graph.nodes)].index("GatherND") == narrowed
    (logits,) = interpret(graph, [x, np.int64([[[-1]], [[0]]])])
    assert_close(logits[:, 0], plain(model, {"x": x})[0][[0, 1], [-1, 0]])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (PROMPT, {"tempurature": 1}, "no search option 'tempurature'"),
        (PROMPT, {"top_k": 2.5}, "'top_k' must be an integer"),
        (PROMPT, {"temperature": float("nan")}, "finite"),
        (PROMPT, {"do_sample": 1}, "True or False"),
        (PROMPT, {"max_length": 601}, "context_length"),
        (PROMPT, {"max_length": 5}, "exceeds max length"),
        (PROMPT, {"do_sample": True, "top_p": 2}, "top_p"),
        (PROMPT, {"do_sample": True, "num_beams": 2}, "num_beams"),
        (PROMPT, {"num_return_sequences": 2}, "num_return_sequences"),
        (PROMPT, {"batch_size": 4}, "do not divide"),
        ([], {}, "empty"),
        ([-1], {}, "token -1 is outside"),
        ([VOCABULARY], {}, "outside the vocabulary"),
    ],
)
def test_a_bad_start_is_refused(models, prompt, options, message):
    with pytest.raises(RuntimeError, match=message):
        start(ours, models(ours), prompt, **options)


@pytest.mark.parametrize(
    ("call", "argument", "message"),
    [
        ("append_tokens", RAGGED, "only once"),
        ("rewind_to", 2, "only to 0"),
        ("rewind_to", 7, "cannot rewind"),
        ("get_sequence", 3, "no sequence 3"),
        ("set_logits", [0.0], "3 x 259 logits"),
        ("get_output", "other", "'other' was not found"),
    ],
)
def test_a_bad_call_changes_nothing(models, call, argument, message):
    generator = start(ours, models(ours), RAGGED, batch_size=3)
    with pytest.raises(RuntimeError, match=message):
        getattr(generator, call)(argument)
    assert generate(generator, 3) == generate(start(ours, models(ours), RAGGED, batch_size=3), 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vision": {"filename": "v.onnx"}}, "needs images"),
        ({"speech": {"filename": "s.onnx"}}, "needs audio"),
        ({"decoder": {"pipeline": [{}]}}, "pipeline of decoders"),
        ({"decoder": {"filename": "../model.onnx"}}, "outside the folder"),
        ({"decoder": {"filename": "other.onnx"}}, "other.onnx"),
        ({"decoder": {"inputs": {"input_ids": "ids"}}}, "no input 'ids'"),
        ({"decoder": {"outputs": {"logits": "scores"}}}, "no output 'scores'"),
        ({"decoder": {"outputs": {"present_key_names": "keys.%d"}}}, "'keys.0'"),
        ({"decoder": {"head_size": None}}, "head_size in genai_config.json is missing"),
        ({"decoder": 3}, "model.decoder in genai_config.json must be an object"),
        ({"context_length": "long"}, "context_length in genai_config.json must be an integer"),
        ({"vocab_size": 100}, "vocab_size is 100"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(folders, changes, message):
    config = ours.Config(folders())
    with pytest.raises(RuntimeError, match=message):
        config.overlay(json.dumps({"model": changes}))
        start(ours, ours.Model(config))


def test_a_folder_names_providers_but_only_the_program_gives_them_options(tmp_path, mock):
    path = Path(save_folder(tmp_path / "model"), "genai_config.json")
    document = json.loads(path.read_text())
    document["model"]["decoder"]["session_options"]["provider_options"] = [{mock.MOCK: {"library": "theirs.so"}}]
    path.write_text(json.dumps(document))
    config = ours.Config(path.parent)
    model = ours.Model(config)
    assert model._session.get_provider_options()[mock.MOCK] == {} and model.device_type != "CPU"
    generator = start(ours, model)
    generate(generator, 2)
    assert_up_to_date("buffers", generator)
    config.clear_providers()
    assert ours.Model(config).device_type == "CPU"


def test_only_the_program_loads_an_operator_library(tmp_path):
    library = extensions_library()
    folder = Path(save_folder(tmp_path / "model"))
    model = onnx.load(folder / "model.onnx")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(["a"], object), "lower"))
    model.graph.node.add(op_type="StringUpper", domain="ai.onnx.contrib", input=["lower"], output=["upper"])
    onnx.save(model, folder / "model.onnx")
    document = json.loads((folder / "genai_config.json").read_text())
    document["model"]["decoder"]["session_options"]["custom_ops_library"] = library
    (folder / "genai_config.json").write_text(json.dumps(document))
    config = ours.Config(folder)
    with pytest.raises(RuntimeError, match="native code"):
        ours.Model(config)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"custom_ops_library": library}}}}))
    generator = start(ours, ours.Model(config))
    generate(generator, 2)
    assert len(generator.get_sequence(0)) == len(PROMPT) + 2


def test_every_name_of_onnxruntime_genai_is_there():
    for name in set(dir(theirs)) - {"onnxruntime_genai"}:
        if not name.startswith("_"):
            members = [member for member in dir(getattr(theirs, name)) if not member.startswith("_")]
            assert not [member for member in members if not hasattr(getattr(ours, name), member)], name


def test_what_is_lacking_is_refused_by_name(models):
    model = models(ours)
    calls = {
        "Images.open needs images": lambda: ours.Images.open("cat.png"),
        "Audios.open_bytes needs audio": lambda: ours.Audios.open_bytes(b""),
        "Adapters needs adapters": lambda: ours.Adapters(model),
        "Engine needs continuous batching": lambda: ours.Engine(model),
        "create_multimodal_processor needs images and audio": model.create_multimodal_processor,
        "set_guidance needs guidance": lambda: ours.GeneratorParams(model).set_guidance("regex", "a+"),
    }
    for message, call in calls.items():
        with pytest.raises(NotImplementedError, match=message):
            call()
