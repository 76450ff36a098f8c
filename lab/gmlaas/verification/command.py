"""The command: find the suspect, decide what it may be sent, and ask it."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from gmlaas.verification.files import Answers, write_probes
from gmlaas.verification.page import write_page
from gmlaas.verification.plan import Plan, make_plan
from gmlaas.verification.stored import KeyItems, stored_items
from gmlaas.verification.suspects import (
    Client,
    Scores,
    ask_oracle,
    first_rows,
    open_folder,
    require_same_inputs,
)
from gmlaas.verification.verdicts import LEVEL, Verdict, judge
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.transports.http import Hints, HttpTransport
from gmlaas_server.inference.predictor import Predictor, load_predictor
from gmlaas_shared.errors import BadData, BadSetting
from gmlaas_shared.models.remote import RemoteNetwork
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.headers import parse_headers
from gmlaas_shared.protocol.interface import locate
from gmlaas_shared.protocol.keyfile import read_key

Notice = Callable[[str], None]


def _print_notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def verify(
    suspect: Path | str | Oracle | None,
    victim: Path | str,
    *,
    redis: str | None = None,
    state_dir: Path | str | None = None,
    level: float = LEVEL,
    max_items: int | None = None,
    send_features_of: Collection[str] = (),
    trust: bool = False,
    page: Path | str | None = None,
    probes: Path | str | None = None,
    neighbourhoods: bool = False,
    model: str | None = None,
    key_file: Path | None = None,
    headers: Sequence[str] | None = None,
    inputs: Mapping[str, str] | None = None,
    output: str | None = None,
    classes: int | None = None,
    notice: Notice = _print_notice,
) -> list[Verdict]:
    """Test a suspect against each key that has kept items. Returns the likeliest first.

    Args:
        suspect: A URL, an Oracle, a model's or run's folder, or a file of answers. None with `probes`.
        victim: The folder of the model that was served.
        redis, state_dir: The server's store.
        level: Bounds the chance of naming any key whose answers played no part in the suspect's training.
        max_items: How many of each key's items are asked, at most. By default, as its defense says.
        send_features_of: Ids or names of the keys whose features may leave this machine.
        trust: Open a folder that runs its own code or names a server.
        page: Where to write the page of evidence.
        probes: Write the probes to this file, and test nothing.
        neighbourhoods: In that file, give hosted items as graphs and not by id.
        model, key_file, headers, inputs, output, classes: For a URL, as in `attack`.
    """
    _check_options(suspect, level, max_items, probes, page)
    victim = Path(victim)
    original = load_predictor(victim, "cpu")

    def read_keys() -> list[KeyItems]:
        if keys := stored_items(victim, redis=redis, state_dir=state_dir):
            return keys
        raise BadSetting(
            f"the store holds no marks of the model in {victim}: --victim must be the very model that was "
            "served with --defense tiebreak or dawn, not a retrained one, and its items must not have expired"
        )

    def plan_to_send(where: str) -> Plan:
        return _plan_to_send(original, read_keys(), max_items, send_features_of, where, notice)

    if suspect is None:
        assert probes is not None
        queries = plan_to_send(f"written to {probes}").queries
        count = write_probes(Path(probes), original, queries, neighbourhoods=neighbourhoods)
        notice(f"Wrote {count:,} probes. Ask the suspect each one, then verify the file of its answers.")
        return []

    scores: Scores
    with ExitStack() as stack:
        name = str(suspect) if isinstance(suspect, Path | str) else suspect.card.name
        if isinstance(suspect, str) and "://" in suspect:
            url, model = locate(suspect, model)
            # Never from the environment, which may well hold the key of the owner's own server.
            key, extra = read_key(key_file) if key_file else "", parse_headers(headers or (), "--header")
            connection = stack.enter_context(closing(Connection(url, key, notice, extra)))
            suspect = Client(HttpTransport(connection, model, _hints(original, classes, inputs, output)))
            name = f"{suspect.card.name} at {connection.url}"
        if not isinstance(suspect, Path | str):
            require_same_inputs(name, suspect.card, original.network.spec)
            plan = plan_to_send(f"sent to {name}")
            scores = ask_oracle(suspect, original, plan.queries, notice)
        elif Path(suspect).is_file():
            answers = Answers(Path(suspect), original)
            plan = make_plan(original, read_keys(), max_items, lambda key, item: answers.has(item.query))
            if not plan.probes:
                raise BadData(f"{suspect} answers none of the items that the store holds of this model")
            scores = answers.scores(plan.queries)
        else:
            folder = open_folder(Path(suspect), original, trust=trust)
            if isinstance(folder.network, RemoteNetwork):
                plan = plan_to_send(f"sent to the server behind {name}")
            else:
                plan = make_plan(original, read_keys(), max_items)
            scores = list(first_rows(folder, plan.queries))
    outcome = judge(plan, scores, level)
    if missing := sum(own is None for own in scores[: len(plan.classes.queries)]):
        notice(f"{missing} of the first probes have no answer, so the classes may be matched wrongly.")
    if page is not None:
        write_page(Path(page), name, victim, plan, outcome, level)
    return outcome.verdicts


def _check_options(
    suspect: object, level: float, max_items: int | None, probes: Path | str | None, page: Path | str | None
) -> None:
    if not 0 < level < 1:
        raise BadSetting(f"the level must lie between 0 and 1, not {level}")
    if max_items is not None and max_items < 1:
        raise BadSetting(f"--max-items must be at least 1, not {max_items}")
    if (suspect is None) == (probes is None):
        raise BadSetting("give either a suspect, or --probes FILE to write what to ask it")
    for path in (Path(given) for given in (probes, page) if given is not None):
        if path.exists():
            raise BadSetting(f"{path} already exists: choose another name")
        if not path.parent.is_dir():
            raise BadSetting(f"cannot write {path}: there is no folder {path.parent}")


def _plan_to_send(
    victim: Predictor,
    keys: Sequence[KeyItems],
    max_items: int | None,
    named: Collection[str],
    where: str,
    notice: Notice,
) -> Plan:
    """For a suspect that gets to see the probes. Of clients' features it gets only `named` keys'."""
    allowed = {_key_id(keys, name) for name in named}
    plan = make_plan(victim, keys, max_items, lambda key, item: item.is_hosted or key.id in allowed)
    withheld = sum(plan.withheld.values())
    if not plan.probes:
        raise BadSetting(
            f"all {withheld:,} kept items hold features that clients sent, which the suspect would see. "
            "Name the keys that you suspect with --send-features-of ID|NAME"
        )
    sent = sum(not probe.item.is_hosted for probe in plan.probes)
    hosted = len({probe.item.query.digest() for probe in plan.probes if probe.item.is_hosted})
    parts = [f"{len(plan.classes.queries):,} items of your own data, to match the classes"]
    if hosted:
        parts.append(f"{hosted:,} items of the hosted graph that clients asked, perhaps with neighbours")
    if sent:
        parts.append(f"{sent:,} items with the features that {', '.join(named)} sent")
    notice(f"To be {where}: {'; '.join(parts)}.")
    if withheld:
        notice(f"{withheld:,} items with clients' features are withheld: see --send-features-of.")
    return plan


def _key_id(keys: Sequence[KeyItems], name: str) -> str:
    found = [key.id for key in keys if key.id == name] or [key.id for key in keys if key.name == name]
    if not found:
        raise BadSetting(f"no key with kept items has the id or name {name!r}")
    if len(found) > 1:
        raise BadSetting(f"several keys are named {name!r}, so give an id: {', '.join(found[:10])}")
    return found[0]


def _hints(
    victim: Predictor, classes: int | None, inputs: Mapping[str, str] | None, output: str | None
) -> Hints:
    """A suspect that publishes no card is taken to have the victim's inputs."""
    spec = victim.network.spec
    return Hints(
        classes=classes or spec.classes,
        feature_range=victim.data.feature_range,
        features=spec.features,
        output=output,
        inputs=inputs,
        task=spec.task,
        kind=spec.kind,
        edge_features=spec.edge_features or None,
        edge_types=spec.edge_types or None,
    )
