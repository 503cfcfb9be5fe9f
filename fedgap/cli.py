"""The command line. Results go to standard output; progress and errors to standard error.

This module has few top-level imports, so that `main` installs its SIGINT handler early.
"""

import gc
import importlib
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from fedgap.protocol.errors import escape_control_characters, to_user_error

if TYPE_CHECKING:
    import typer

# Each is the function of that name in the module of that name, under fedgap.commands.
_COMMANDS = "run analyze budget verify show export init examples exact dimension link server node"
_INTERRUPT_EXIT_STATUS = 130  # the exit status that shells give to Ctrl-C


def build_application() -> typer.Typer:
    """Return the Typer application with all commands."""
    import typer.core

    # With rich installed, typer escapes "[default: ...]" for rich even where it prints plain text.
    typer.core.HAS_RICH = False
    app = typer.Typer(
        help="How well does each client of a federation generalize under a hard bit budget, and why?",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in _COMMANDS.split():
        app.command()(getattr(importlib.import_module(f"fedgap.commands.{name}"), name))
    return app


def main() -> None:
    """Run a command. An expected error is printed as one message, without a traceback."""
    interrupt_monitor = _InterruptMonitor()
    try:
        interrupt_monitor.install_handlers()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # parallelism is across processes
        gc.set_threshold(50_000)  # importing torch makes a million objects, and none is garbage
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        build_application()(prog_name="fedgap")
    except (Exception, KeyboardInterrupt) as error:
        if interrupt_monitor.was_interrupted or isinstance(error, KeyboardInterrupt):
            sys.exit(_INTERRUPT_EXIT_STATUS)
        if not (user_error := to_user_error(error)):
            raise
        print(f"fedgap: {escape_control_characters(str(user_error))}", file=sys.stderr)
        sys.exit(user_error.status)
    finally:
        interrupt_monitor.remove_handlers()
        gc.freeze()  # skips a full garbage collection at exit


class _InterruptMonitor:
    """Records SIGINT, because a library being imported may convert it to another exception."""

    was_interrupted = False

    def install_handlers(self) -> None:
        # Leave an ignored SIGINT ignored.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._handle_interrupt)
            sys.unraisablehook = self._handle_unraisable

    def remove_handlers(self) -> None:
        """Restore the default action, so that SIGINT terminates the process during shutdown."""
        if signal.getsignal(signal.SIGINT) == self._handle_interrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _handle_interrupt(self, *_: object) -> None:
        self.was_interrupted = True
        raise KeyboardInterrupt

    def _handle_unraisable(self, unraisable: Any) -> None:
        """Raise again a KeyboardInterrupt that Python discarded in a callback or destructor."""
        if not self.was_interrupted:
            sys.__unraisablehook__(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            import _thread
            import threading

            threading.Timer(0.01, _thread.interrupt_main).start()
