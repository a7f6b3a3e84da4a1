import pytest
import yaml

from hf_nullspace import UsageError
from hf_nullspace.settings import coerce, dump_yaml, load_yaml

ORDER = int | list[int] | list[str] | None


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("1e-3", float, 0.001),
        ("4", float, 4.0),
        ("010", int, 10),
        ("no", bool, False),
        ("False", bool | None, False),
        ("null", str | None, None),
        ("none", str | list[str] | None, "none"),
        ("{} in a photo", str, "{} in a photo"),
        ("1993", ORDER, 1993),
        ("[3, 1]", ORDER, [3, 1]),
        ("3,1", ORDER, [3, 1]),
        ('["3", "1"]', ORDER, ["3", "1"]),
        ("[no, 007, bus]", ORDER, ["no", "007", "bus"]),
        ("vision", list[str], ["vision"]),
        ("11", list[int] | None, [11]),
    ],
)
def test_text_takes_the_type_of_its_key(text, kind, expected):
    value = coerce({"key": text}, {"key": kind})["key"]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "kind"), [("fast", float), ("nan", float), ("1.5", int), (True, int), ("0,001", float)]
)
def test_a_bad_value_is_named(value, kind):
    with pytest.raises(UsageError, match=f"rate={value!r} is not valid; expected {kind.__name__}"):
        coerce({"rate": value}, {"rate": kind})


def test_an_unknown_key_suggests_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'learning_rate'"):
        coerce({"learnig_rate": 1}, {"learning_rate": float, "seed": int})


def test_written_yaml_reads_back_the_same_here_and_in_stock_yaml():
    values = {"names": ["no", "007", "1e3", "12", "null", "", "猫", "a: b"], "rate": 1e-8, "on": True, "gone": None}
    assert load_yaml(dump_yaml(values)) == yaml.safe_load(dump_yaml(values)) == values
