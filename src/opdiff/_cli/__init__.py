"""The command line. Nothing here imports torch until a command runs."""

import io
import sys
import traceback

import typer

from opdiff._cli import comparing, doctoring, importing, profiling, recording, reproducing, showing
from opdiff._errors import OpdiffError
from opdiff._version import __version__

_NO_CANN = (
    "opdiff: error: torch_npu is installed but cannot load ({}), which stops torch from loading. "
    "Install CANN and source its set_env.sh. To compare traces or record on a CPU without it, "
    "set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(comparing.demo)
app.command(context_settings={"allow_interspersed_args": False})(recording.record)
app.command()(comparing.compare)
app.command()(comparing.run)
app.command()(comparing.diff)
app.command()(comparing.check)
app.command()(reproducing.repro)
app.command()(showing.show)
app.command()(doctoring.doctor)
app.command("import")(importing.import_)
app.add_typer(profiling.app, name="profile")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opdiff {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Find the first wrong op between two PyTorch runs, and its source line.

    Exit status: 0 for a match, 1 for a divergence, 2 when it could not compare.
    New here? Try `opdiff demo`.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.argv[1:2] != ["record"]:
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opdiff")
    except OpdiffError as error:
        from opdiff._cli.terminal import complain

        complain(error)
        sys.exit(2)
    except Exception as error:  # Python's own status of 1 would read as "diverged"
        if str(error).startswith("Failed to load the backend extension: torch_npu"):
            print(_NO_CANN.format(error.__cause__), file=sys.stderr)
            sys.exit(2)
        traceback.print_exc()
        print(
            "opdiff: this is a bug in opdiff. Please report it with the traceback.", file=sys.stderr
        )
        sys.exit(2)
