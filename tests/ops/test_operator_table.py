import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_table.py"))


def test_the_page_is_current():
    assert TOOL["PAGE"].read_text() == TOOL["page"](), "run `python tools/operator_table.py`"


@pytest.mark.parametrize(
    ("op", "way"),
    [
        ("LSTM", "Kernel"),
        ("LayerNormalization", "Expanded"),
        ("NonZero", "Expanded"),
        ("Einsum", "Expanded or NumPy"),
        ("Loop", "Control flow"),
        ("SequenceMap", "Subgraph"),
        ("ImageDecoder", "NumPy"),
        ("Upsample", "Upgraded"),
    ],
)
def test_each_way_is_told_apart(op, way):
    assert TOOL["way_of"](op) == way
