"""What the tools share when they are run with `python -m`. Their options are spelt as onnxruntime's are."""

import contextlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from onnxjit.errors import Error
from onnxjit.tools.annotation import INT_MAX


@contextlib.contextmanager
def arguments_of(parser: ArgumentParser) -> Iterator[Namespace]:
    """A bad model or argument ends the program with one line."""
    try:
        yield parser.parse_args()
    except (Error, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


def add_inference_options(parser: ArgumentParser) -> None:
    parser.add_argument("--auto_merge", action="store_true", help="take two sizes that an operator combines as equal")
    parser.add_argument("--int_max", type=int, default=INT_MAX, help="no size is larger than this")
    parser.add_argument("--guess_output_rank", action="store_true", help="unknown operators keep their input's rank")
    parser.add_argument("--verbose", type=int, default=0, help="no effect")
    parser.add_argument("--save_as_external_data", action="store_true", help="write the weights to a second file")
    parser.add_argument("--all_tensors_to_one_file", action="store_true", help="always so")
    parser.add_argument("--external_data_location", help="the name of that file")
    parser.add_argument("--external_data_size_threshold", type=int, default=1024, help="smaller weights stay inside")
