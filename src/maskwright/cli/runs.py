"""Commands that look at a run, at the machine or at another trainer's command."""

import shlex
from typing import Annotated

import typer

import maskwright
from maskwright.api.status import examine
from maskwright.cli import options as o
from maskwright.cli.output import Output, columns, table, tradeoff_lines
from maskwright.reporting import formatting
from maskwright.telemetry.history import History


def status(run: Annotated[str, o.argument("RUN|LOG", "A run, or another trainer's log or output folder.")]) -> Output:
    """Say whether a run is normal, and if not, why.

    \b
    maskwright status run
    maskwright status dumped/xlm_en/train.log
    """
    history, result = examine(run)
    state: str = result.state
    if history.steps and result.step:
        state += f": {formatting.step(history.steps[-1], history, result.state == 'running')}"
    elif history.stage != History().stage:
        state += f": {history.stage}"
    plot = formatting.loss_plot(history, counted="steps" if result.step else "records")
    return Output(result, [result.verdict, state, *plot, *map(formatting.finding, result.findings)])


def report(
    run: Annotated[list[str], o.argument("RUN...", "One run, or several to draw together.")],
    out: Annotated[
        str | None, o.option("FILE", "By default report.html, or comparison.html, in the first run.")
    ] = None,
) -> Output:
    """Write a page on one run or several, that opens offline.

    \b
    maskwright report run
    """
    result = maskwright.report(run, out=out)
    return Output(result, [result.path])


def doctor(
    out: Annotated[str | None, o.option("DIR", "The folder that the ranks should share; by default this one.")] = None,
) -> Output:
    """Check this machine and its devices; under a launcher, every rank and the network.

    \b
    maskwright doctor
    srun --ntasks=2 maskwright doctor
    """
    result = maskwright.doctor(out)
    lines = table(result.machine.items())
    if result.ranks:
        header = ["rank", "host", "device", "GFLOP/s", "clock", "folder", "software"]
        lines += ["", *columns([header, *map(_rank_row, result.ranks)]), ""]
    problems = [formatting.finding(finding) for finding in result.findings if finding.severity != "info"]
    return Output(result, [*lines, *(problems or ["Ready to train."])])


def _rank_row(rank: maskwright.RankCheckup) -> list[str]:
    folder = "shared" if rank.sees_folder else "its own"
    speed = f"{rank.gflops:,}"
    return [str(rank.rank), rank.host, rank.device, speed, f"{rank.clock_offset:+.2f} s", folder, rank.software]


def export(
    run: Annotated[str, typer.Argument(metavar="MODEL", help="A run, a Transformers folder or a Hub model.")],
    out: Annotated[str, o.option("DIR", "A new or empty folder.")],
    step: Annotated[
        int | None, o.option("N", "The checkpoint's step; by default the one that the run exports itself.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write DIR/model.onnx, checked in onnxruntime.")] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="Also write DIR/model_int8.onnx, unless it loses too much.")
    ] = False,
    valid: Annotated[
        str | None, o.option("FILE", "Examples to check int8 on; by default the run's held-out ones.")
    ] = None,
    push: Annotated[str | None, o.option("REPO", "Upload it to this Hub repository, private if it is new.")] = None,
) -> Output:
    """Write a model, or one of its checkpoints, as a stock Transformers folder.

    \b
    maskwright export run --out model-so-far
    maskwright export classifier --out shipped --onnx --int8
    """
    result = maskwright.export(**locals())
    places = {"onnx": result.onnx, "int8": result.int8, "pushed to": result.url}
    also = [(name, place) for name, place in places.items() if place]
    what = "The model" if result.step is None else f"Step {result.step:,}"
    return Output(result, [f"{what} is in {result.out}", *table(also), *tradeoff_lines(result.tradeoff, {})])


def migrate(
    command: Annotated[list[str], o.argument("-- OLD COMMAND LINE", "As it was typed for the old tool.")],
) -> Output:
    """Translate another trainer's pretraining or fine-tuning command.

    It knows Transformers, fairseq, BERT, ALBERT and XLM.

    \b
    maskwright migrate -- python run_pretraining.py --input_file=data.tfrecord --output_dir=out --do_train
    maskwright migrate -- python run_glue.py --model_name_or_path bert-base-cased --train_file train.csv --do_train
    """
    result = maskwright.migrate(command)
    return Output(result, [*map(shlex.join, result.commands), *(f"# {note}" for note in result.notes)])
