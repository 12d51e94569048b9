"""The command line, which parses arguments, calls the Python interface and prints the result."""

import gc
import sys

from typer.main import get_group

from groupfit.cli.commands import app
from groupfit.cli.process import supervise_process
from groupfit.runtime.imports import reduce_startup_time


def main() -> None:
    """Run the command in sys.argv."""
    reduce_startup_time()
    try:
        with supervise_process():
            root = get_group(app)
            # Parsing the root's options first would make typer load pydantic before a command's --help.
            if command := root.commands.get("".join(sys.argv[1:2])):
                command.main(sys.argv[2:], prog_name=f"groupfit {command.name}")
            else:
                root.main(prog_name="groupfit")
    finally:
        gc.freeze()  # collecting the libraries' objects at exit is slow
