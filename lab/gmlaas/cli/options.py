"""Options that several commands share."""

from typing import Annotated

from typer import Context, Option

from gmlaas_shared.errors import BadSetting

Device = Annotated[str, Option(help="auto, cpu or cuda.", envvar="GMLAAS_DEVICE")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A method's setting.")]


def _require_nothing(context: Context, listing: bool) -> bool:
    if listing:
        for parameter in context.command.params:
            parameter.required = False
    return listing


# With it, a command gets None for the arguments that it otherwise requires.
ListFlag = Annotated[
    bool,
    Option(
        "--list",
        is_eager=True,
        callback=_require_nothing,
        help="Only list the built-in methods or, if one is named, its settings.",
    ),
]


def settings_of(assignments: list[str] | None) -> dict[str, str]:
    if bad := [text for text in assignments or [] if "=" not in text]:
        raise BadSetting(f"--set takes KEY=VALUE, not {bad[0]!r}")
    return dict(text.split("=", 1) for text in assignments or [])
