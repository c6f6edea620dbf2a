"""The command line: each command passes its options to the function of the same name, and prints the result."""

import atexit
import gc
import sys
import time
import traceback
from typing import Annotated, NoReturn

import typer

from maskwright.cli import models, output, runs, training
from maskwright.errors import InputError, MaskwrightError, Stopped, first_line, is_out_of_memory
from maskwright.run.session import default_fatal_handler
from maskwright.version import __version__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    training.demo, training.prepare, training.pretrain, runs.status, runs.report, runs.doctor, runs.export,
    models.evaluate, models.fill, training.finetune, training.compare, training.distill, models.predict,
    runs.migrate,
):  # fmt: skip
    app.command()(command)


@app.callback(invoke_without_command=True)
def _maskwright(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Fine-tune, adapt, pretrain and ship BERT-family text encoders.

    \b
    maskwright demo
    maskwright finetune sentence-transformers/all-MiniLM-L6-v2 --train train.tsv --out tuned
    maskwright pretrain corpus.txt --out run --time 10m
    maskwright status run

    Every command takes --json (one JSON object on stdout) and --debug (tracebacks).
    """
    if version or not context.invoked_subcommand:
        typer.echo(f"maskwright {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    _collect_garbage_less_often()
    arguments = sys.argv[1:]
    # What follows `--` is another tool's command line.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own = arguments[:end]
    as_json = "--json" in own
    debug = "--debug" in own
    arguments = [word for word in own if word not in ("--json", "--debug")] + arguments[end:]
    default_fatal_handler.set(lambda error: output.print_error(error, as_json))
    try:
        result = app(arguments, prog_name="maskwright", standalone_mode=False)
        if isinstance(result, output.Output):
            output.print_result(result, as_json)
            sys.exit(0)
    except Exception as caught:
        if debug:
            traceback.print_exc()
        error = _explained(caught, arguments)
    except KeyboardInterrupt:
        error = _interrupted()
    else:
        if not result:
            sys.exit(0)
        error = _interrupted()  # typer turns Ctrl-C into an exit status
    if error.told_elsewhere:
        time.sleep(1.5)  # a launcher ends the job at the first exit, so let rank 0 speak first
    else:
        output.print_error(error, as_json)
    sys.exit(error.exit_status)


def _collect_garbage_less_often() -> None:
    """Skip the full collections while torch is imported and at exit, which take seconds and free little."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)  # Python's own is 10; young garbage is collected as ever
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would report each of its uncollected objects as a leak
        gc.freeze()


def _interrupted() -> Stopped:
    return Stopped("stopped", "Interrupted.", "Repeat the command to resume.")


def _explained(error: Exception, arguments: list[str]) -> MaskwrightError:
    if isinstance(error, MaskwrightError):
        return error
    if isinstance(error, typer.Abort):
        # typer takes any EOFError for the user's Ctrl-D, but nothing here prompts.
        cause = error.__cause__ or error.__context__
        return _explained(cause, arguments) if isinstance(cause, EOFError) else _interrupted()
    if hasattr(error, "format_message"):  # the parser's errors, whose class typer does not export
        commands = {command.callback.__name__ for command in app.registered_commands if command.callback}
        program = f"maskwright {arguments[0]}" if arguments and arguments[0] in commands else "maskwright"
        return InputError("bad-usage", error.format_message(), f"See `{program} --help`.")
    if is_out_of_memory(error):
        return MaskwrightError(
            "out-of-memory", f"Memory ran out: {first_line(error)}.", "Free some, or use a smaller model."
        )
    if isinstance(error, OSError):
        return MaskwrightError(
            "io-error", f"{first_line(error)}.", "Check that path and its disk, and repeat the command."
        )
    message = f"Unexpected {type(error).__name__}: {first_line(error)}."
    return MaskwrightError("internal-error", message, "Repeat the command with --debug, and report what it prints.")
