"""The typed pipeline file. `docs/reference/pipeline.md` describes every setting."""

import difflib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from itertools import chain
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import numpy as np
import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.kinds import kind_settings

MAX_COLUMNS = 4_000
ROUNDS = 2_000
HALF_LIVES = [timedelta(hours=1), timedelta(days=1), timedelta(days=7), timedelta(days=30)]
# Each forest engine's `Trainer`, by name so that no library is imported until its engine is used.
ENGINES = {
    "lightgbm": "embedforest.forests.lightgbm_engine:LightGBM",
    "xgboost": "embedforest.forests.xgboost_engine:XGBoost",
    "random": "embedforest.forests.random.engine:RandomForest",
}


def _registered(engine: str) -> str:
    if engine not in ENGINES:
        raise ValueError(f"should be {' or '.join(map(repr, ENGINES))}.")
    return engine


Engine = Annotated[str, AfterValidator(_registered)]
Count = Annotated[int, Field(ge=1)]
Duration = Annotated[timedelta, Field(ge=timedelta(seconds=1))]
Share = Annotated[float, Field(gt=0, lt=0.5)]
_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Names = Annotated[list[str], _OneOrMore]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @classmethod
    def _keys(cls) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls._keys():
                close = difflib.get_close_matches(str(key), cls._keys(), 1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(cls._keys())}."
                raise ValueError(f"unknown setting {key!r}. {hint}")
        return {} if given is None else given


class Data(Section):
    train: str
    valid: str | None = None
    test: str | None = None
    label: str
    header: Names = []
    positive: Annotated[str | None, BeforeValidator(lambda v: str(v) if isinstance(v, bool) else v)] = None
    weight: str | None = None
    impressions: str | None = None
    group: str | None = None
    time: str | None = None
    time_format: str | None = None
    segment: str | None = None
    label_delay: Annotated[timedelta, Field(ge=timedelta(0))] = timedelta(0)
    negative_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    valid_share: Share = 0.1
    test_share: Share = 0.1
    shard_rows: Count | None = None

    @property
    def sources(self) -> dict[str, str]:
        given = {"train": self.train, "valid": self.valid, "test": self.test}
        return {split: url for split, url in given.items() if url is not None}

    @property
    def columns(self) -> list[str]:
        """The columns with a role other than feature."""
        roles = (self.label, self.weight, self.impressions, self.group, self.time, self.segment)
        return [name for name in roles if name is not None]


class History(Section):
    keys: Annotated[Names, Field(min_length=1, max_length=16)]
    values: Annotated[Names, Field(max_length=16)] = []
    id: str | None = None
    half_lives: Annotated[list[Duration], _OneOrMore, Field(min_length=1, max_length=8)] = HALF_LIVES
    max_events: Annotated[int, Field(ge=1_000)] | None = None
    max_silence: Duration | None = None
    when_stale: Literal["warn", "refuse"] = "warn"

    @property
    def columns(self) -> list[str]:
        return [*self.keys, *self.values, *filter(None, [self.id])]

    def check(self, data: Data) -> None:
        if data.time is None:
            raise ValueError(
                f"features.history needs data.time, the column that says when each row of {self.keys[0]!r} happened."
            )
        for name, times in Counter([*self.columns, data.time, data.label]).items():
            if times > 1:
                role = {data.time: "is data.time", data.label: "is the label"}.get(name, "it names elsewhere too")
                raise ValueError(f"features.history names {name!r}, which {role}. Remove it there.")


class Features(Section):
    model_config = ConfigDict(extra="allow")  # every registered kind of column has a list under its name
    __pydantic_extra__: dict[str, Names] = Field(init=False)

    text: Names = []
    category: Names = []
    numeric: Names = []
    timestamp: Names = []
    vector: Names = []
    sequence: dict[str, str] = {}  # for each list, the category of the same things
    training_only: Names = []
    monotone: dict[str, Literal["increasing", "decreasing"]] = {}
    pretrained: Annotated[str, Field(min_length=1)] | None = None  # a text encoder's name on the hub, or its folder
    history: History | None = None
    grams: Annotated[int, Field(ge=16, le=1 << 22)] = 49_292
    top_ids: Count = 10_000
    counting: bool = True
    combinations: Annotated[int, Field(ge=0, le=256)] = 48
    max_keys: Annotated[int, Field(ge=1, le=1 << 28)] = 4_000_000
    overlap: bool = True
    linear_score: bool = True

    @model_validator(mode="after")
    def _with_implied_kinds(self) -> Self:
        """A training-only column has no kind, and a monotone one is numeric, unless all columns are yet to be typed."""
        kinds = {kind: self.listed(kind) for kind in ("text", "category", "numeric", "timestamp")}
        if self.columns:
            kinds["numeric"] = self.numeric + [name for name in self.monotone if name not in self.numeric]
        for kind, names in kinds.items():
            self.__dict__[kind] = [name for name in names if name not in self.training_only]
        return self

    @property
    def columns(self) -> list[str]:
        return [name for kind in kind_settings() for name in self.listed(kind)]

    def listed(self, kind: str) -> list[str]:
        """A sequence and its candidate count as categories, unless the columns are still to be typed."""
        names = getattr(self, kind, [])
        if kind == "category" and self.sequence and any(getattr(self, each, []) for each in kind_settings()):
            return names + [name for name in dict.fromkeys(chain(*self.sequence.items())) if name not in names]
        return names

    @classmethod
    def _keys(cls) -> list[str]:
        return list(dict.fromkeys([*kind_settings(), *cls.model_fields]))


class Network(Section):
    workers: Count = 1
    gpu: bool = False
    width: Annotated[int, Field(ge=8, le=1_024, multiple_of=8)] | None = None
    residual_units: list[Count] = [128, 64]
    dot_products: bool = True
    head: bool = True
    numbers: Literal["stacked", "embedded", "both"] | None = None
    batch_size: Count | None = None
    learning_rate: Annotated[float, Field(gt=0)] = 0.002
    embedding_rate: Annotated[float, Field(gt=0)] = 0.05
    epochs: Annotated[float, Field(gt=0)] = 30
    patience: Count = 3


class Factors(Section):
    enabled: bool = True
    pairs: Annotated[int, Field(ge=0, le=256)] = 24


class RandomForest(Section):
    embeddings: bool = True
    trees: Annotated[int, Field(ge=1, le=10_000)] | None = None
    leaf_size: Count | None = None
    min_leaf: Count = 1
    max_depth: Count | None = None
    columns: Count | None = None
    row_share: Annotated[float, Field(gt=0, le=1)] = 0.632
    sample: Annotated[float, Field(gt=0, le=1)] = 0.01
    missing_branch: bool = True
    smoothing: bool = True
    steepness: Annotated[float, Field(ge=0, le=100)] = 0.3


class Forest(Section):
    model_config = ConfigDict(extra="allow")  # every registered engine may have a section under its name

    engine: Annotated[list[Engine], _OneOrMore, Field(min_length=1)] = ["lightgbm"]
    workers: Count = 1
    rows: Literal["held_out", "all"] = "held_out"
    held_out_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    rounds: Count | dict[Engine, Count] = ROUNDS
    patience: Count = 40
    lightgbm: dict[str, Any] = {}
    xgboost: dict[str, Any] = {}
    random: RandomForest = RandomForest()
    memory_gb: Annotated[float, Field(gt=0)] | None = None

    def rounds_of(self, engine: str) -> int:
        return self.rounds.get(engine, ROUNDS) if isinstance(self.rounds, dict) else self.rounds

    def params_of(self, engine: str) -> Any:
        return getattr(self, engine, {})

    @classmethod
    def _keys(cls) -> list[str]:
        return list(cls.model_fields | ENGINES)


class Refine(Section):
    enabled: bool = False
    engine: Annotated[list[Engine], _OneOrMore] = []  # none means every engine of the forest
    epochs: Annotated[float, Field(gt=0)] = 4
    patience: Count = 3
    batch_size: Count | None = None
    rate: Annotated[float, Field(gt=0)] = 1.0
    harden: bool = True


class Blends(Section):
    enabled: bool = True
    segments: Annotated[int, Field(ge=0, le=256)] = 16


class Serving(Section):
    model: str | None = None
    budget_us: Annotated[float, Field(gt=0)] | None = None
    match_network: bool = False


class Gate(Section):
    max_relative_loss: Annotated[float, Field(gt=0)] | None = None
    max_calibration_error: Annotated[float, Field(ge=0)] = 0.1
    max_latency_ratio: Annotated[float, Field(gt=0)] = 3.0
    max_latency_us: Annotated[float, Field(gt=0)] = 10_000.0
    accept_columns: Names = []


class Retrain(Section):
    window: Annotated[timedelta, Field(ge=timedelta(hours=1))] | None = None
    delay: Annotated[timedelta, Field(ge=timedelta(0))] | None = None
    partition_timezone: ZoneInfo = ZoneInfo("UTC")
    max_volume_ratio: Annotated[float, Field(gt=1)] = 3.0
    max_label_ratio: Annotated[float, Field(gt=1)] = 2.0
    skip: Annotated[list[date], _OneOrMore] = []
    accept: Annotated[list[date], _OneOrMore] = []
    network: Literal["scratch", "warm", "keep"] = "scratch"
    max_network_age: Annotated[timedelta, Field(gt=timedelta(0))] = timedelta(days=7)
    max_champion_age: Annotated[timedelta, Field(gt=timedelta(0))] | None = timedelta(days=30)
    catch_up: bool = True
    gate: Gate = Gate()
    cron: str | None = None
    timezone: ZoneInfo = ZoneInfo("UTC")


class Log(Section):
    """The settings that decide which rows a log gives, and their labels."""

    task: str
    seed: int
    data: Data
    training_only: list[str]  # features.training_only
    delay: timedelta | None  # retrain.delay
    max_label_ratio: float  # retrain.max_label_ratio


class Pipeline(Section):
    name: Annotated[str, Field(min_length=1, max_length=200)] = "embedforest"
    task: Literal["binary", "regression", "multiclass", "ranking"] = "binary"
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    data: Data
    features: Features = Features()
    network: Network = Network()
    factors: Factors = Factors()
    forest: Forest = Forest()
    refine: Refine = Refine()
    blends: Blends = Blends()
    serving: Serving = Serving()
    retrain: Retrain = Retrain()

    @property
    def log(self) -> Log:
        return Log(
            task=self.task,
            seed=self.seed,
            data=self.data,
            training_only=self.features.training_only,
            delay=self.retrain.delay,
            max_label_ratio=self.retrain.max_label_ratio,
        )

    @property
    def columns(self) -> list[str]:
        """All that the log must have."""
        features = self.features
        return self.data.columns + features.columns + features.training_only + list(features.monotone)

    @property
    def workers(self) -> int:
        """The size of the largest worker group."""
        return max(self.network.workers, self.forest.workers)

    @model_validator(mode="after")
    def _promises_can_be_kept(self) -> Self:
        """Scoring must read a monotone column only as a number, and a training-only column not at all."""
        features = self.features
        uses = {f"features.{kind}": features.listed(kind) for kind in kind_settings() if kind != "numeric"}
        uses |= {f"data.{role}": [getattr(self.data, role)] for role in ("label", "segment")}
        if history := features.history:
            uses["features.history"] = [*history.keys, *history.values, self.data.time or ""]
        for setting, names in (("training_only", features.training_only), ("monotone", list(features.monotone))):
            if names and self.task == "multiclass":
                raise ValueError(f"features.{setting} needs one score a row, but task: multiclass has one a class.")
            for use, others in uses.items():
                if both := set(names) & set(others):
                    raise ValueError(f"features.{setting} has {min(both)!r}, so {use} can't. Remove it from one.")
            uses[f"features.{setting}"] = names
        if features.monotone and self.refine.enabled:
            raise ValueError("features.monotone can't hold with refine.enabled, which moves every leaf. Remove one.")
        if features.monotone and self.network.numbers == "embedded":
            raise ValueError("features.monotone needs trees that read the numbers. Set network.numbers to both.")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        data, features = self.data, self.features
        if data.label in features.columns:
            raise ValueError(f"the label {data.label!r} is also listed under features. Remove it there.")
        for role in ("segment", "group", "time", "impressions"):  # a regression may weigh each row by its label
            if getattr(data, role) == data.label:
                raise ValueError(f"data.{role} names the label, {data.label!r}. Name another column, or remove it.")
        if len(set(data.header)) < len(data.header):
            raise ValueError("data.header names a column twice.")
        if len(features.columns) > MAX_COLUMNS:
            raise ValueError(f"features lists {len(features.columns):,} columns; the limit is {MAX_COLUMNS:,}.")
        for kind in kind_settings():
            for name, times in Counter(features.listed(kind)).items():
                if times > 1:
                    raise ValueError(f"features.{kind} lists {name!r} {times} times.")
        if both := set(features.sequence) & set(features.sequence.values()):
            raise ValueError(f"features.sequence has {min(both)!r} as a list and as a candidate, which must be one ID.")
        if self.task == "ranking" and data.group is None:
            raise ValueError("task: ranking needs data.group, the column that says which rows compete.")
        if self.task != "binary" and (data.impressions or data.positive or data.negative_rate < 1):
            raise ValueError("data.impressions, data.positive and data.negative_rate need task: binary.")
        if unknown := set(self.refine.engine) - set(self.forest.engine):
            raise ValueError(f"refine.engine has {min(unknown)}, which forest.engine lacks.")
        if features.history:
            features.history.check(data)
        if data.label_delay and data.time is None:
            raise ValueError("data.label_delay needs data.time.")
        return self


def load_pipeline(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Pipeline:
    """A checked pipeline from a file or a mapping, after overrides such as "forest.workers=3".

    Paths in a file are relative to the file; all others to the current folder.
    """
    if isinstance(source, Mapping):
        where, settings = "The pipeline", _with_absolute_paths(_plain_values(source), ".")
    else:
        where, url = os.fspath(source), storage.absolute(source)
        try:
            with storage.reading(url) as file:
                settings = yaml.load(file.read(), _Loader)
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"Can't read the pipeline file {where}: {error}") from None
        if not isinstance(settings, dict):
            raise InputError(f"{where} should be a YAML mapping with at least data.train and data.label.")
        settings = _with_absolute_paths(settings, os.path.dirname(url))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as forest.workers=2, not {override!r}.")
        try:
            settings = _with_setting(settings, key.split("."), yaml.safe_load(text))
        except yaml.YAMLError as error:
            raise InputError(f"The value in --set {override} is not YAML: {error}") from None
    try:
        return Pipeline.model_validate(_with_absolute_paths(settings, "."))
    except ValidationError as error:
        problems = [
            ": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")]))
            for e in error.errors()
        ]
        raise InputError(f"{where} is not valid:\n  " + "\n  ".join(problems)) from None


class _Loader(yaml.SafeLoader):
    """PyYAML would silently keep only the last of two sections with one name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, times in Counter(str(key.value) for key, _ in node.value).items():
            if times > 1:
                raise yaml.YAMLError(f"the key {key!r} appears {times} times in one section")
        return super().construct_mapping(node, deep)


def _plain_values(value: Any) -> Any:
    """With NumPy's and pandas' scalars and arrays as the Python values that a YAML file would give."""
    if isinstance(value, Mapping):
        return {_plain_values(key): _plain_values(item) for key, item in value.items()}
    if isinstance(value, np.timedelta64):
        return value.astype("timedelta64[us]").item()
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1 is 0.1, not 0.10000000149
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        items = map(_plain_values, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    return _plain_values(value[()]) if isinstance(value, np.ndarray) else value


def _with_setting(section: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    section = section if isinstance(section, Mapping) else {}
    return {**section, keys[0]: _with_setting(section.get(keys[0]), keys[1:], value)}


def _with_absolute_paths(settings: Mapping[str, Any], folder: str) -> Mapping[str, Any]:
    data = settings.get("data")
    for split in ("train", "valid", "test"):
        if isinstance(data, Mapping) and isinstance(data.get(split), str | os.PathLike):
            settings = _with_setting(settings, ["data", split], storage.absolute(data[split], folder))
    features = settings.get("features")
    if isinstance(features, Mapping) and isinstance(encoder := features.get("pretrained"), str | os.PathLike):
        path = storage.absolute(encoder, folder)
        settings = _with_setting(settings, ["features", "pretrained"], path if os.path.isdir(path) else str(encoder))
    return settings
