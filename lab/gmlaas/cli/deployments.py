"""The options that concern somebody else's server."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gmlaas.cli.options import settings_of
from gmlaas_shared.errors import BadSetting

if TYPE_CHECKING:
    from gmlaas_shared.protocol.upstream import Upstream

Headers = Annotated[
    list[str] | None,
    Option("--header", metavar="'NAME: VALUE'", help="One that the server needs, such as x-api-key or Host."),
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="FIELD=NAME", help="The model's name for x, edge_attr, ... (detected)"),
]
OutputName = Annotated[
    str | None, Option(metavar="NAME", help="Which of its outputs has the labels or scores. (detected)")
]
ModelName = Annotated[
    str | None, Option(metavar="NAME", help="With a URL: the model's name there, or NAME/versions/N.")
]
MaxNodes = Annotated[int | None, Option(min=1, help="With a URL: the most nodes that one request may have.")]

# The options of `gmlaas import` that suit only one kind of model.
FOR_URL = {"model": "--model", "headers": "--header", "max_nodes": "--max-nodes"}
FOR_BOTH = {"dataset", "out", "task", "classes", "split", "returns", "layers", "inputs", "output"}


def input_names(assignments: list[str] | None) -> dict[str, str]:
    if bad := [text for text in assignments or [] if "=" not in text]:
        raise BadSetting(f"--input takes FIELD=NAME, such as x=features, not {bad[0]!r}")
    return settings_of(assignments)


def options_for_url(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - {"factory", *FOR_URL, *FOR_BOTH}:
        if options[name]:
            flag = {"arguments": "set", "transforms": "transform"}.get(name, name.replace("_", "-"))
            raise BadSetting(f"--{flag} is for a model's own code, not for a URL")
    return {name: options[name] for name in (*FOR_URL, *FOR_BOTH)} | {
        "inputs": input_names(options["inputs"])
    }


def options_for_module(options: dict[str, Any]) -> dict[str, Any]:
    for name, flag in FOR_URL.items():
        if options[name]:
            raise BadSetting(f"{flag} is for a server, whose URL starts with http:// or https://")
    if options["weights"] is None:
        raise BadSetting("give --weights, the file of the model's trained weights")
    own = {name: value for name, value in options.items() if name not in FOR_URL}
    return own | {"inputs": input_names(options["inputs"])}


def summary(upstream: "Upstream", hops: int) -> str:
    """What `gmlaas import URL` found out, for the owner to check."""
    inputs = upstream.interface.inputs
    taken = ", ".join(
        field if each.name == field else f"{field} as {each.name}" for field, each in inputs.items()
    )
    lines = [
        f"It takes {taken}, and returns {upstream.reading.returns} in {upstream.reading.output}.",
        f"Its depth is taken to be {hops}. If it has another number of layers, give --layers.",
    ]
    if upstream.credentials:
        lines.append(
            f"The values of {', '.join(upstream.credentials)} are not stored. Other commands read them, "
            f"as lines `Name: value`, from {upstream.headers_variable}."
        )
    return "\n".join(lines)
