"""Parse the command line, run the command, and turn its failure into a message and a status."""

import os
import signal
import sys
import time
import traceback
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from io import TextIOWrapper

from swin_det import __version__
from swin_det.cli import comparing, detectors, diagnostics, labels, runs
from swin_det.compat.imports import MissingLibraryError, explaining_missing_libraries
from swin_det.errors import GraphError, InputError, MissingOpError, RunError, Stopped

# For each command: the function that adds its flags, whose docstring is its help, and its action.
_COMMANDS: dict[str, tuple[Callable[[ArgumentParser], None], Callable[..., None]]] = dict(
    demo=(runs.add_demo, runs.run_demo),
    models=(detectors.add_models, detectors.run_models),
    train=(runs.add_train, runs.run_train),
    test=(runs.add_test, runs.run_test),
    eval=(labels.add_eval, labels.run_eval),
    compare=(comparing.add_compare, comparing.run_compare),
    check=(labels.add_check, labels.run_check),
    predict=(detectors.add_predict, detectors.run_predict),
    export=(detectors.add_export, detectors.run_export),
    doctor=(diagnostics.add_doctor, diagnostics.run_doctor),
    convert=(detectors.add_convert, detectors.run_convert),
    info=(diagnostics.add_info, diagnostics.run_info),
    run=(runs.add_run, runs.run_run),
)
_FAILURE, _USER_MISTAKE, _SIGNALLED = 1, 2, 128
_SECONDS_FOR_FIRST_PROCESS = 10


def build_parser() -> ArgumentParser:
    common = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    common.add_argument("--traceback", action="store_true", help="show an error's cause in full")
    about = "Swin Transformer detectors on mmdet."
    parser = ArgumentParser("swin-det", description=about, parents=[common])
    parser.add_argument("--version", action="version", version=f"swin-det {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_flags, _) in _COMMANDS.items():
        about = add_flags.__doc__ or ""
        add_flags(commands.add_parser(name, help=about, description=about, parents=[common]))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, TextIOWrapper):  # a name that the terminal cannot show is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(build_parser().parse_args(argv))
    command, shows_traceback = options.pop("command"), options.pop("traceback", False)
    try:
        with explaining_missing_libraries():
            _COMMANDS[command][1](**options)
    except (InputError, MissingOpError, MissingLibraryError, RunError, OSError) as error:
        _wait_for_first_process()
        if shows_traceback:
            traceback.print_exc()
        else:
            print(f"swin-det: error: {error}", file=sys.stderr)
        if isinstance(error, GraphError) and command == "train":
            arguments = [*(argv or sys.argv[1:]), "--execution", "batched"]
            print(f"To go on: {runs.resume_command(arguments)}", file=sys.stderr)
        return _FAILURE if isinstance(error, RunError | OSError) else _USER_MISTAKE
    except MemoryError:
        print("swin-det: error: Out of memory. Give it less input at once.", file=sys.stderr)
        return _FAILURE
    except Stopped as stop:
        from mmengine.dist import barrier, is_main_process

        if is_main_process():
            print(f"swin-det: {stop}", file=sys.stderr)
            if command == "train":
                print(f"To go on: {runs.resume_command(argv or sys.argv[1:])}", file=sys.stderr)
        barrier()  # torchrun ends every process once one has left
        return _SIGNALLED + stop.signal_number
    except KeyboardInterrupt:
        print("swin-det: interrupted", file=sys.stderr)
        return _SIGNALLED + signal.SIGINT
    return 0


def _wait_for_first_process() -> None:
    """If it has met the same error, it prints it and exits, and torchrun then ends this one."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_FIRST_PROCESS)
