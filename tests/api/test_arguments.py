from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter, ValidationError

import garner_ray
from garner_ray import GarnerError
from garner_ray.api.arguments import Codes, File, Flag, LabelKind, Labels, Names, Number, Text, WholeNumber, checked


@checked
def echo(
    top: WholeNumber,
    *,
    radius_m: Number = 0,
    why: Flag = False,
    path: File | None = None,
    text: Text | None = None,
    labels: Labels | None = None,
    without: Names = (),
    unknown: Codes = (),
    kind: LabelKind = "auto",
):
    return locals()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top", np.int16(3)),
        ("radius_m", np.float32(0.5)),
        ("radius_m", 2),
        ("why", np.True_),
        ("path", Path("a")),
        ("text", np.str_("a")),
        ("kind", np.str_("counts")),
        ("labels", pd.DataFrame({"a": [1]})),
        ("labels", {1: 2}),
        ("without", np.array(["a", "b"])),
        ("unknown", np.int64(-999)),
        ("unknown", {"-", -1}),
    ],
)
def test_an_argument_arrives_unconverted(name, value):
    assert echo(**{"top": 1, name: value})[name] is value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: echo(1.0), "echo: top is 1.0. It must be a whole number."),
        (lambda: echo(1, text=b"a"), "echo: text is b'a'. It must be text."),
        (lambda: echo(1, why=1), "echo: why is 1. It must be True or False."),
        (lambda: echo(1, kind="x"), "echo: kind is 'x'. It must be auto, classes, numbers or counts."),
        (lambda: echo(), "echo: missing required argument 'top'. See help(echo)."),
        (lambda: echo(tpo=1), "echo: unexpected keyword argument 'tpo'. See help(echo)."),
        (lambda: echo(1, 2), "echo: too many positional arguments. See help(echo)."),
        (lambda: echo(1, top=2), "echo: got multiple values for argument 'top'. See help(echo)."),
        (lambda: garner_ray.Predictor.load(5), "load: path is 5. It must be a path."),
        (
            lambda: garner_ray.Predictor(None, "").predict("town"),
            "predict: city is 'town'. It must be a City, from open_city.",
        ),
    ],
)
def test_a_wrong_call_names_the_argument_its_value_and_what_is_expected(call, message):
    with pytest.raises(GarnerError) as raised:
        call()
    assert str(raised.value) == message


def test_a_validation_error_within_a_function_is_not_the_callers_mistake():
    @checked
    def parse(text: Text):
        return TypeAdapter(int).validate_python(text)

    with pytest.raises(ValidationError):
        parse("a")
