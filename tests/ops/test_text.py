import sys

import numpy as np
import pytest
from support import assert_same, peer, plain, single_node
from tracing import compiled

from onnxjit.errors import Fail
from onnxjit.ops import patterns

TEXTS = np.array(["The café, a  bar;x", "", " ab abc  ", "żółw_9 日本語"], object)


def check(op, x, outputs=1, **attributes):
    model = single_node(op, {"x": x}, outputs, **attributes)
    expected = peer(model, {"x": x})
    assert_same(plain(model, {"x": x}), expected)
    assert_same(compiled(model, {"x": x}), expected)


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": r"\b\w\w+\b", "mincharnum": 1},
        {"tokenexp": r"a|ab|\pL\pL\pL", "mincharnum": 1},
        {"tokenexp": "[[:alpha:]]+", "mincharnum": 3},
        {"tokenexp": ".", "mincharnum": 1},
        {"tokenexp": "never", "mincharnum": 1},
        {"separators": [" ", "(,|;)"], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(rule, mark):
    check("com.microsoft.Tokenizer", TEXTS.reshape(2, 2), mark=mark, pad_value="#", **rule)


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"delimiter": " "}, {"delimiter": "ab", "maxsplit": 1}])
def test_string_split(attributes):
    check("StringSplit", TEXTS[TEXTS != ""], 2, **attributes)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("x", [TEXTS, np.int32([[3, -1]]), np.int64([2**40]), np.float32([0.5]), np.float64([-2])])
def test_murmur_hash(x, positive):
    check("com.microsoft.MurmurHash3", x, positive=positive, seed=42)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "skips"), [(1, 0), (1, 2), (2, 50)])
def test_tf_idf(mode, shortest, skips):
    check(
        "TfIdfVectorizer",
        np.random.default_rng(0).integers(0, 4, (3, 20)),
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=3,
        max_skip_count=skips,
        pool_int64s=[0, 2, 1, 1, 3, 0, 0, 1, 2],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 2, 1, 3],
        weights=[0.5, 1.0, 1.5, 2.0, 2.5],
    )


def test_normalizer_needs_no_installed_locale():
    feeds = {"x": np.array([["ÉTÉ", "Und", "ŻÓŁW"]], object)}
    model = single_node("StringNormalizer", feeds, case_change_action="LOWER", locale="xx_YY", stopwords=["UND"])
    assert_same(plain(model, feeds), [np.array([["été", "żółw"]], object)])


def test_concat_of_scalars_is_an_array():
    feeds = {"a": np.array("on", object), "b": np.array("nx", object)}
    assert_same(plain(single_node("StringConcat", feeds), feeds), [np.array("onnx", object)])


def test_nested_repetition_does_not_backtrack():
    feeds = {"x": np.array(["a" * 200 + "b", "aaa"], object)}
    assert_same(plain(single_node("RegexFullMatch", feeds, pattern="(a+)+"), feeds), [np.array([False, True])])


def test_patterns_that_do_without_re2_match_as_it_does():
    random = np.random.default_rng(0)
    parts = [*"ab_-^]. +é&", "a-c", r"\w", r"\W", r"\d", r"\s", r"\b", r"\.", r"\-", r"\n", "[", "[^", "]+", "]"]
    texts = ["".join(random.choice([*"aabbc_-^]. +&9\n\v\x1c", "é" * (n % 2)], 30)) for n in range(6)]
    drawn = {"".join(random.choice(parts, random.integers(1, 5))) for _ in range(4000)}
    usual = {"[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\w+", "[^ ]+"}
    quick = {pattern for pattern in drawn | usual if patterns._SIMPLE.fullmatch(pattern)}
    assert usual < quick
    for pattern in quick:
        ours, general = patterns.compiled(pattern), patterns._General(pattern)
        for text in texts:
            assert (ours.findall(text), ours.split(text)) == (general.findall(text), general.split(text)), pattern
            assert bool(ours.fullmatch(text[:2])) == bool(general.fullmatch(text[:2])), pattern


def test_only_a_general_pattern_needs_re2(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    assert plain(single_node("RegexFullMatch", {"x": TEXTS}, pattern="[ abc]+"), {"x": TEXTS})[0].sum() == 1
    with pytest.raises(Fail, match=r"RegexFullMatch.*pip install 'onnxjit\[regex\]'"):
        plain(single_node("RegexFullMatch", {"x": TEXTS}, pattern="(a|b)+"), {"x": TEXTS})


def test_a_broken_pattern_is_named():
    with pytest.raises(Fail, match=r"'\(a' is not a valid regular expression"):
        plain(single_node("RegexFullMatch", {"x": TEXTS}, pattern="(a"), {"x": TEXTS})
