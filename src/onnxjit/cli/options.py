"""The arguments that several subcommands share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import click

import onnxjit
from onnxjit.api.options import TARGET, engine_settings
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.codegen import processors
from onnxjit.model.source import ModelSource
from onnxjit.providers import registry
from onnxjit.settings import Settings

Command: TypeAlias = Callable[..., Any]

FILE = click.Path(dir_okay=False, path_type=Path)
model_argument = click.argument("model", type=click.Path(path_type=Path))
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
threads_option = click.option(
    "--threads", type=click.IntRange(0), default=0, help="Threads for a run; 0 is one for each core."
)
provider_option = click.option(
    "--provider",
    "providers",
    multiple=True,
    default=["CPUExecutionProvider"],
    metavar="NAME[:KEY=VALUE,...]",
    help="An execution provider, such as webgpu, with its options; repeat it, best first.",
)


@dataclass(frozen=True)
class SessionRecipe:
    model: Path
    threads: int
    providers: tuple[str, ...]
    optimise: bool
    disabled_rules: tuple[str, ...]
    target: str | None
    libraries: tuple[Path, ...]

    def options(self, runtime: ModuleType = onnxjit) -> Any:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = self.threads
        if not self.optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.target:
            options.add_session_config_entry(TARGET, self.target)
        for library in self.libraries:
            options.register_custom_ops_library(str(library.absolute()))
        return options

    def cpu_settings(self) -> Settings:
        """For compiling without a session."""
        if [parse_provider(text)[0] for text in self.providers] != [registry.CPU]:
            raise click.UsageError("only the CPU's code can be compiled for another machine, so leave out --provider")
        return engine_settings(self.options(), {registry.CPU: {}}, self.disabled_rules)

    def open(self, runtime: ModuleType = onnxjit, config: Mapping[str, str] | None = None) -> onnxjit.InferenceSession:
        """`runtime` is any package with onnxruntime's API."""
        providers, options = [parse_provider(text) for text in self.providers], self.options(runtime)
        for key, value in (config or {}).items():
            options.add_session_config_entry(key, value)
        return runtime.InferenceSession(
            str(self.model), options, providers, disabled_optimizers=list(self.disabled_rules)
        )


def parse_provider(text: str) -> tuple[str, dict[str, str]]:
    name, _, given = text.partition(":")
    pairs = [option.partition("=") for option in given.split(",") if option]
    if not all(key and equals for key, equals, _ in pairs):
        raise click.BadParameter(f"{text!r} is not of the form NAME:KEY=VALUE,...", param_hint="--provider")
    spellings = {registry.short_name(known): known for known in registry.known()}
    return spellings.get(name.lower(), name), {key: value for key, _, value in pairs}


def _assignment(flag: str, name: str, metavar: str, convert: Callable[[str], Any], meaning: str) -> Command:
    """An option that is repeated to build a dict."""

    def parse(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
        parsed = {}
        for text in given:
            key, _, value = text.rpartition("=")
            try:
                parsed[key] = convert(value)
            except ValueError:
                key = ""
            if not key:
                raise click.BadParameter(f"{text!r} is not of the form {metavar}")
        return parsed

    return click.option(flag, name, multiple=True, metavar=metavar, callback=parse, help=meaning)


def _sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(map(int, text.split(",")))
    if min(sizes) < 0:
        raise ValueError(text)
    return sizes


def _gathered(keyword: str, recipe: Any, *parameters: Command) -> Callable[[Command], Command]:
    """Adds parameters to a command, which gets them as one dataclass."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**given: Any) -> Any:
            gathered = recipe(**{field.name: given.pop(field.name) for field in fields(recipe)})
            return command(**{keyword: gathered}, **given)

        return functools.reduce(lambda inner, parameter: parameter(inner), reversed(parameters), gather)

    return decorate


session_options = _gathered(
    "recipe",
    SessionRecipe,
    model_argument,
    threads_option,
    provider_option,
    click.option("--optimise/--no-optimise", default=True, help="Whether to rewrite and fuse."),
    click.option("--disable", "disabled_rules", multiple=True, metavar="RULE", help="Turn off a rewrite, or 'fuse'."),
    click.option("--target", metavar="NAME", help="Tile kernels for this instruction set instead of the host's."),
    click.option("--library", "libraries", multiple=True, type=FILE, help="An operator library to load; repeat it."),
)

feed_options = _gathered(
    "feeds",
    FeedRecipe,
    click.option(
        "-i",
        "--input",
        "files",
        multiple=True,
        metavar="[NAME=]PATH",
        help="A .npy, .npz or .pb file, or an ONNX test-data folder. Without any, inputs are random.",
    ),
    _assignment("--dim", "dims", "DIM=SIZE", _sizes, "The size of a named dim of random inputs; otherwise 1."),
    _assignment("--shape", "shapes", "NAME=SIZE,...", _sizes, "The whole shape of a random input."),
    _assignment("--fill", "fills", "NAME=VALUE", str, "One value for every element of an input."),
    click.option("--seed", type=click.IntRange(0), default=0, help="For random inputs."),
)


def _processors(
    _context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]
) -> list[processors.Processor]:
    try:
        return list(dict.fromkeys(processors.parse(name.strip()) for names in given for name in names.split(",")))
    except onnxjit.Error as error:
        raise click.BadParameter(str(error)) from error


example_option = click.option(
    "--example",
    "examples",
    multiple=True,
    metavar="PATH",
    help="One whole set of inputs, in a .npz file or an ONNX test-data folder; repeat it.",
)
processors_option = click.option(
    "--for",
    "wanted",
    multiple=True,
    metavar="PROCESSOR,...",
    callback=_processors,
    help=f"Any of {', '.join(processors.LEVELS)}, with any +FEATURE, as in +dotprod; otherwise native.",
)


def check_destination(destination: Path, model: Path, others: Iterable[Path] = ()) -> None:
    """Refuse, before any long work, a place that does not exist or that holds something the command reads."""
    if not destination.parent.is_dir():
        raise click.ClickException(f"cannot write {destination}: there is no folder {destination.parent}")
    if destination.exists():
        inputs = [*model_files(model), *others]
        if any(path.exists() and destination.samefile(path) for path in inputs):
            raise click.ClickException(f"will not overwrite {destination}, which is an input")


def model_files(model: Path) -> list[Path]:
    """The model and its external weights."""
    import onnx

    from onnxjit.api.saving import messages_in
    from onnxjit.model import protobuf

    messages = messages_in(protobuf.parse(ModelSource(model).main))
    tensors = [message for message in messages if isinstance(message, onnx.TensorProto)]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [model, *(model.parent / protobuf.text(location) for location in sorted(locations))]
