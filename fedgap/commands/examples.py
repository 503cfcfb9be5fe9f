"""`fedgap examples`"""

from typing import Annotated

import typer


def examples(
    name: Annotated[str | None, typer.Argument(help="The example to print.")] = None,
) -> None:
    """List the bundled studies, or print one to start from."""
    from fedgap.experiments import examples

    if name:
        print(examples.get_path(name).read_text(encoding="utf-8"), end="")
        return
    for example_name in examples.list_names():
        print(f"{example_name:<15} {examples.read_summary(example_name)}")
