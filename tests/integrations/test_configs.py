"""pydantic models, OmegaConf and transformers configs in the state."""

import copy
import dataclasses
import enum
from typing import Any, Generic, TypeVar

import pytest

import zckpt
from tests.engine.load import test_matching

pydantic = pytest.importorskip("pydantic")
omegaconf = pytest.importorskip("omegaconf")
OmegaConf = omegaconf.OmegaConf
load = test_matching.load
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
T = TypeVar("T")


class Kind(enum.Enum):
    ADAM = 1
    SGD = 2


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


class Stage(pydantic.BaseModel, frozen=True):
    kind: Kind = Kind.ADAM


class Wrapped(pydantic.BaseModel, Generic[T]):
    item: T


class Job(pydantic.BaseModel, extra="allow"):
    lr: float = 0.1
    stages: list[Stage] = pydantic.Field(default_factory=list)
    wrapped: Wrapped[Stage] | None = None
    sizes: pydantic.RootModel[list[int]] | None = None
    _visits: int = 0

    @pydantic.field_validator("lr")
    @classmethod
    def halve(cls, lr):
        return lr / 2


def test_a_pydantic_model_is_filled_without_being_validated_again(load):
    saved = Job(lr=1, stages=[{"kind": 2}], wrapped={"item": {}}, sizes=[1], note="x")
    saved._visits = 3
    load({"job": saved}, {"job": (own := Job())})
    assert own == saved
    assert (own.lr, own._visits, own.model_fields_set) == (0.5, 3, saved.model_fields_set)
    assert own.model_dump_json() == saved.model_dump_json()
    with pytest.raises(zckpt.StateMismatchError, match="stage/more: missing"):
        load({"stage": Stage()}, {"stage": pydantic.create_model("Stage", kind=(Kind, Kind.SGD), more=(int, 1))()})


class Login(pydantic.BaseModel):
    user: str
    key: pydantic.SecretStr | None = None
    pin: str = pydantic.Field("", exclude=True)


def test_what_a_pydantic_model_derives_past_its_checks_is_loaded_too(load):
    class Sized(pydantic.BaseModel, frozen=True):
        width: int

        def model_post_init(self, context):
            object.__setattr__(self, "half", self.width // 2)

    load({"size": Sized(width=8)}, state := {"size": Sized(width=2)})
    assert vars(state["size"]) == {"width": 8, "half": 4}


def test_secrets_are_not_written_and_the_states_own_stay(load, tmp_path):
    saved = {"login": Login(user="a", key="hunter2", pin="hunter3")}
    report = load(saved, state := {"login": Login(user="b", key="new", pin="1")})
    assert b"hunter" not in stored_bytes(tmp_path)
    assert (state["login"], type(state["login"].pin)) == (Login(user="a", key="new", pin="1"), str)
    assert report.kept == ("login/key", "login/pin")
    load({"login": Login(user="a")}, state)
    assert state["login"].key.get_secret_value() == "new"
    for target in ({"login": Login(user="b")}, {}):
        with pytest.warns(RuntimeWarning, match="'login/(key|pin)' was a secret"):
            load(saved, target)


def test_a_config_keeps_interpolations_missing_values_and_flags(load, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "hunter2")
    text = "{a: 2, b: '${a}', key: '${oc.env:MADE_UP_KEY}', todo: '???', sub: {list: [1, {x: 2}]}, gained: {y: 1}}"
    own = OmegaConf.create("{a: 1, b: 0, key: null, todo: 5, sub: {list: [7, 8, 9]}}")
    sub = own.sub
    load({"cfg": OmegaConf.create(text)}, {"cfg": own})
    assert OmegaConf.to_container(own) == OmegaConf.to_container(OmegaConf.create(text))
    assert (own.b, own.key, OmegaConf.is_missing(own, "todo"), sub.list[1].x) == (2, "hunter2", True, 2)
    assert b"hunter" not in stored_bytes(tmp_path)
    OmegaConf.set_readonly(frozen := OmegaConf.create([0]), True)
    load({"cfg": OmegaConf.create([1, 2])}, state := {"cfg": frozen})
    assert (frozen, state["cfg"], OmegaConf.is_readonly(state["cfg"])) == ([0], [1, 2], True)


@dataclasses.dataclass
class Optim:
    kind: Kind = Kind.ADAM
    lr: float = omegaconf.MISSING


@dataclasses.dataclass
class Schema:
    optim: Optim = dataclasses.field(default_factory=Optim)
    second: Optim | None = None
    more: list[Optim] = dataclasses.field(default_factory=list)
    weights: dict[str, int] = dataclasses.field(default_factory=lambda: {"old": 1})
    steps: int = 1
    anything: Any = None


def test_a_structured_config_keeps_its_schema(load):
    saved = Schema(Optim(Kind.SGD, 0.1), Optim(lr=0.2), [Optim(Kind.SGD, 0.3)], {"new": 2}, 5, {"a": [1]})
    load({"cfg": OmegaConf.structured(saved)}, {"cfg": (own := OmegaConf.structured(Schema))})
    assert OmegaConf.to_object(own) == saved
    with pytest.raises(omegaconf.ValidationError):
        own.steps = "many"
    load({"cfg": OmegaConf.structured(Schema)}, {"cfg": own})
    assert own == OmegaConf.structured(Schema)


def closed(contents):
    OmegaConf.set_struct(config := OmegaConf.create(contents), True)
    return config


def test_a_config_that_has_changed_is_a_mismatch_and_stays_as_it_was(load):
    plain = OmegaConf.to_container(OmegaConf.structured(Schema))
    for saved, own, message in [
        ({"a": 1, "sub": {}}, OmegaConf.create({"a": 0, "sub": {"new": 1}}), "cfg/sub/new: missing"),
        ({"a": 1, "sub": {"a": 1, "old": 1}}, closed({"a": 0, "sub": {"a": 0}}), "cfg/sub/old: in the checkpoint"),
        (plain | {"steps": "many"}, OmegaConf.structured(Schema), "cfg/steps: the state's config refuses"),
        ({"a": "${eval:'1'}"}, OmegaConf.create({"a": 0}), "calls a resolver"),
        ({"a": ["${${b}:1}"], "b": "eval"}, OmegaConf.create({}), "calls a resolver"),
        ([1], OmegaConf.create({"a": 0}), "DictConfig, the checkpoint a .*ListConfig"),
    ]:
        before = OmegaConf.to_container(own)
        with pytest.raises(zckpt.StateMismatchError, match=message):
            load({"cfg": OmegaConf.create(saved)}, {"cfg": own})
        assert OmegaConf.to_container(own) == before
    load({"cfg": OmegaConf.create({"a": "${now:%H}"})}, {"cfg": OmegaConf.create({"a": "${now:%H}"})})


def test_a_part_of_a_config_is_saved_with_what_it_refers_to_but_no_secret(load, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "hunter2")

    def whole(size):
        return OmegaConf.create({"size": size, "key": "${oc.env:MADE_UP_KEY}", "net": {"w": "${size}", "k": "${key}"}})

    load({"net": whole(4).net}, state := {"net": whole(8).net})
    assert (state["net"].w, state["net"].k) == (4, "hunter2")
    assert b"hunter" not in stored_bytes(tmp_path)


def test_a_part_of_a_config_is_saved_with_the_values_that_it_gives_itself(load):
    whole = OmegaConf.create(
        {"lr": 1, "text": r"\\\${a}", "a.b": {"w": 4, "h": "${.w}", "note": "${text}"}, "steps": [{"lr": "${lr}"}]}
    )
    for part in (whole["a.b"], OmegaConf.merge(whole["a.b"], {"w": 9}), whole.steps[0]):
        load({"part": part}, state := {"part": OmegaConf.create()})
        assert dict(state["part"]) == dict(part)


def test_without_a_config_in_the_state_interpolations_warn(load):
    load({"cfg": OmegaConf.create({"a": [1]})}, state := {})
    assert repr(state) == repr({"cfg": {"a": [1]}})
    with pytest.warns(RuntimeWarning, match="mere text"):
        load({"cfg": OmegaConf.create({"a": 1, "b": "${a}"})}, {})


def test_configs_are_put_back_when_a_module_refuses(load):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(1, 1)
    model.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    own = {"cfg": OmegaConf.create({"sub": {"a": 0, "list": [1]}}), "job": Job()}
    before = copy.deepcopy(own)
    saved = {"cfg": OmegaConf.create({"sub": {"a": 1, "list": [], "b": 2}}), "job": Job(lr=4, note=1)}
    with pytest.raises(zckpt.StateMismatchError, match="ZeroDivisionError"):
        load(saved | {"model": model}, own | {"model": model})
    assert own == before


def test_transformers_configs_come_back_equal(load):
    transformers = pytest.importorskip("transformers")
    pairs = [
        (transformers.LlamaConfig(num_hidden_layers=1, num_labels=3, dtype="bfloat16", mine=1), None),
        (transformers.GPT2Config(n_embd=24), None),
        (transformers.CLIPConfig(text_config={"hidden_size": 16}), None),
        (transformers.GenerationConfig(do_sample=True, top_k=3, watermarking_config={"bias": 1.0}), {"bias": 2.0}),
    ]
    for saved, watermark in pairs:
        own = type(saved)(**({"watermarking_config": watermark} if watermark else {}))
        load({"config": saved}, {"config": own})
        assert (own == saved, own.to_json_string()) == (True, saved.to_json_string())
    load({"all": [pairs[2][0]] * 2}, state := {"all": [transformers.CLIPConfig()]})
    assert state["all"] == [pairs[2][0]] * 2
    own = transformers.LlamaConfig(attn_implementation="eager")
    load({"config": transformers.LlamaConfig(attn_implementation="sdpa")}, {"config": own})
    assert own._attn_implementation == "eager"
    with pytest.raises(zckpt.StateMismatchError, match=r"GPT2Config, the checkpoint a .*LlamaConfig"):
        load({"config": own}, {"config": transformers.GPT2Config()})


def test_training_arguments_keep_their_process_and_their_token(load, tmp_path):
    transformers = pytest.importorskip("transformers")

    @dataclasses.dataclass
    class Arguments(transformers.TrainingArguments):
        model_init_kwargs: dict | None = None
        eos_token: str = "<a>"

    def arguments(token, **options):
        return Arguments("out", use_cpu=True, hub_token=token, model_init_kwargs={"token": token}, **options)

    saved, own = arguments("hunter2", learning_rate=0.5, lr_scheduler_type="cosine", eos_token="<b>"), arguments("new")
    report = load({"args": saved}, {"args": own})
    assert b"hunter" not in stored_bytes(tmp_path)
    assert own.to_dict() == saved.to_dict() | {"model_init_kwargs": {"token": "new"}}
    assert (own.hub_token, own.eos_token, own.world_size) == ("new", "<b>", 1)
    assert own.lr_scheduler_type is transformers.SchedulerType.COSINE
    assert report.kept == ("args/hub_token", "args/model_init_kwargs/token")
