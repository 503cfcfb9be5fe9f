"""The text of `--help`."""

from typer.testing import CliRunner

from fedgap.cli import build_application


def test_no_command_escapes_its_brackets():
    app = build_application()
    names = [command.callback.__name__ for command in app.registered_commands]
    texts = {name: CliRunner().invoke(app, [name, "--help"]).output for name in names}
    assert " [default: flower]" in texts["run"]
    assert not [name for name, text in texts.items() if "\\[" in text]
