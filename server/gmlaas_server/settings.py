"""Server settings. Flags beat `GMLAAS_*` variables, which beat the TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from gmlaas_server.limits import MONTHLY, Budget, Count, Rate, RateText, Size, parse_rate
from gmlaas_server.variables import check_variables, is_from_link
from gmlaas_shared.booleans import without_booleans
from gmlaas_shared.card import Limits, Output
from gmlaas_shared.errors import BadSetting, one_line

OrOff = BeforeValidator(lambda value: None if value == "off" else value)
CommaList = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GMLAAS_", env_ignore_empty=True, frozen=True)

    model: Annotated[list[Path], NoDecode, CommaList] = []
    dataset: str = "digits"  # trained and served when no model is named
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    workers: Size = 1
    threads: Size = 1
    share_across_keys: bool = False  # whether different keys' requests may share an imported model's pass
    device: str = "auto"
    redis: SecretStr | None = None  # the URL may hold a password

    output: Output = "labels"
    node_ids: bool = True  # whether ids and pairs on the hosted graph are answered
    rate: RateText = "1000/s"
    burst: Size | None = None
    budget: Annotated[Count | None, OrOff] = None
    monthly: bool = False  # whether the budget renews each month; `budget = "N/month"` sets it
    total_rate: RateText = "off"  # over all keys together
    work_rate: RateText = "20000000/s"  # nodes and edges that a key may send beyond what its queries pay for
    flip_after: Annotated[Count | None, OrOff] = None
    flip_prob: float | None = Field(default=None, ge=0, le=1)
    defense: Annotated[list[str], NoDecode, CommaList] = []
    defenses: dict[str, dict[str, Any]] = {}  # settings by defense name
    secret: SecretStr | None = None  # keys the defenses' randomness; by default drawn once and stored

    state_dir: Path = Path(".gmlaas")
    key_file: Path | None = None
    admin_key_file: Path | None = None
    admin_key: SecretStr | None = None
    # For the printed curl line, where it is typed outside the server's container.
    public_url: str | None = None
    key_reader: str = "cat"

    max_body_bytes: Size = 64 * 2**20
    max_nodes: Size = 20_000
    max_edges: Size = 1_000_000
    max_queue: int = Field(default=1024, ge=2)  # one key gets half
    max_queue_bytes: Size = 256 * 2**20
    max_receipts: Size = 10_000
    receive_seconds: float = Field(default=60, gt=0, le=86400)
    upstream_seconds: float = Field(default=30, gt=0, le=86400)

    request_log: Path | None = None  # a folder
    request_log_share: float = Field(default=0.01, gt=0, le=1)
    request_log_bytes: Size = 64 * 2**20  # for each model

    @classmethod
    def settings_customise_sources(cls, settings_cls: Any, init_settings: Any, **others: Any) -> Any:  # type: ignore[override]
        return (init_settings,)  # `load_settings` adds the environment

    @model_validator(mode="before")
    @classmethod
    def _split_monthly(cls, given: dict[str, Any]) -> dict[str, Any]:
        budget = given.get("budget")
        if isinstance(budget, str) and budget.endswith(MONTHLY):
            return given | {"budget": budget.removesuffix(MONTHLY), "monthly": True}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.workers > 1 and self.redis is None:
            raise ValueError(
                "several workers need --redis: each would otherwise keep its own keys and counts"
            )
        names_flip = "flip_after" in self.model_fields_set or "flip" in self.defense
        if self.flip_prob is not None and not names_flip:
            raise ValueError("flip_prob needs flip_after")
        if self.max_queue_bytes < 2 * self.max_body_bytes:
            raise ValueError("max_queue_bytes must be at least twice max_body_bytes, as one key gets half")
        if idle := self.defenses.keys() - {*self.defense, *self.active_defenses()}:
            raise ValueError(f"{min(idle)} is not on, but has settings: add it to `defense`")
        return self

    @property
    def limit(self) -> Rate | None:
        rate = parse_rate(self.rate)
        return rate and rate._replace(burst=self.burst or rate.burst)

    @property
    def key_budget(self) -> Budget:
        return Budget(self.budget, self.monthly and self.budget is not None)

    @property
    def request_limits(self) -> Limits:
        sizes = self.model_dump(include={"max_nodes", "max_edges", "max_body_bytes"})
        rows = self.max_nodes
        if total := parse_rate(self.total_rate):  # busy keys leave no more room than this
            rows = min(rows, max(1, total.burst // 2))
        return Limits(max_rows=rows, targets=True, **sizes)

    @property
    def admin_key_path(self) -> Path:
        return self.admin_key_file or self.state_dir / "admin.key"

    def active_defenses(self) -> dict[str, dict[str, Any]]:
        """Each defense that is on, in order, with its settings."""
        names = [*self.defense, *["flip"] * (self.flip_after is not None)]
        active = {name: dict(self.defenses.get(name, {})) for name in names}
        if "flip_after" in self.model_fields_set and self.flip_after is None:  # an explicit "off"
            active.pop("flip", None)
        for setting, value in {"after": self.flip_after, "prob": self.flip_prob}.items():
            if "flip" in active and value is not None:
                active["flip"][setting] = value
        return active


def load_settings(config: Path | str | None = None, **flags: Any) -> Settings:
    """Settings from all three sources. A flag that is None was not given."""
    check_variables(Settings.model_fields)
    try:
        file = tomllib.loads(Path(config).read_text("utf-8-sig")) if config else {}
        environment = EnvSettingsSource(Settings)()
    except (ValueError, OSError) as error:
        raise BadSetting(f"cannot read the settings in {config or 'the environment'}: {error}") from None
    if is_from_link("PORT", environment.get("port")):
        del environment["port"]
    given = {name: value for name, value in flags.items() if value is not None}
    if "admin_key_file" in given:
        given.setdefault("admin_key", None)
    return exact_settings(**{**file, **environment, **given})


def exact_settings(**values: Any) -> Settings:
    """These values and the defaults, whatever the environment holds."""
    try:
        return without_booleans(Settings(**values), values)
    except ValidationError as error:
        raise BadSetting(f"bad server setting: {one_line(error)}") from None
