"""The entry point: it gathers the commands, and turns the user's errors into one message."""

import signal
import sys

import typer

from chvit.cli import commands
from chvit.cli.cache import cache_command
from chvit.cli.demo.run import demo_command
from chvit.cli.doctor import doctor_command
from chvit.cli.options import show_messages
from chvit.errors import InputError, MissingExtraError
from chvit_kernels import BackendError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Train and use ChannelViT on multi-channel images."""
    show_messages()


app.command("cache")(cache_command)
app.command("demo")(demo_command)
app.command("doctor")(doctor_command)
for _name in "train", "pretrain", "probe", "eval", "predict", "embed", "measure", "explain":
    app.command(_name)(getattr(commands, f"{_name}_command"))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    try:
        app(prog_name="chvit")
    except (InputError, MissingExtraError, BackendError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
