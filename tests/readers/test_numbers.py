"""Numbers as people write them, and their codes for unknown."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from garner_ray.errors import GarnerError
from garner_ray.readers.numbers import decimal_mark, parse_column, read_classes

NAN = np.nan


def numbers(cells, declared=(), delimiter=",", **others):
    frame = pd.DataFrame({"value": cells, **others})
    frame.attrs["delimiter"] = delimiter
    return parse_column(frame["value"], declared, decimal_mark(frame)).numbers("value", "--unknown=")[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["14.2", " 6 ", "", None, "1e3", ".5"], [14.2, 6, NAN, NAN, 1000, 0.5]),
        (["1,234.5", "12,400"], [1234.5, 12400]),
        (["1.234.567", "12.400", "850"], [1234567, 12400, 850]),
        (["1,5", "1,234"], [1.5, 1.234]),
        (["1,5", "2.5"], [1.5, 2.5]),
        (["31.250", "28.125"], [31.25, 28.125]),
        (["12\u202f400", "1'234.5", "1\xa0234,567", "12,34,567"], [12400, 1234.5, 1234.567, 1234567]),
        (["$27", "$1,200", "($5)", "-$3", "850"], [27, 1200, -5, -3, 850]),
        (["27 €", "1.200,50 €"], [27, 1200.5]),
        (["12%", "0", "3.5 %"], [12, 0, 3.5]),
        (["12.5 m", "7m", "NA"], [12.5, 7, NAN]),
        (["\u22123", "4-", "\uff11\uff12"], [-3, -4, 12]),
        (["250,000+", "2,500-", "52000", "(X)", "N", "**", "-"], [250000, 2500, 52000, NAN, NAN, NAN, NAN]),
        (["1", "NA", "n.a.", "#DIV/0!", "<Null>", "..", "No data", "k.A.", "inf"], [1, *[NAN] * 8]),
    ],
)
def test_numbers_are_read_however_they_are_written(cells, expected):
    np.testing.assert_array_equal(numbers(cells), expected)


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1),
    st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]),
    st.sampled_from(["{}", "€{}", "{} %"]),
)
def test_what_python_formats_is_read_back(cents, marks, form):
    values = [amount / 100 for amount in cents]
    cells = [form.format(f"{value:,.2f}".translate(str.maketrans(",.", marks))) for value in values]
    assert parse_column(pd.Series(cells)).values.tolist() == values


def test_the_other_columns_settle_a_point_or_a_comma():
    assert numbers(["12.400", "850"], lon=["-93,279", "-93,277"]).tolist() == [12400, 850]
    assert numbers(["12,400", "850"], share=["0.5", "0.25"]).tolist() == [12400, 850]
    assert numbers(["12,400", "1,250"], share=["0,5", "0,25"]).tolist() == [12.4, 1.25]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["12,400", "850"], {}),
        (["12.400", "850"], {}),
        (["12.400", "850"], {"lon": ["1.5", "2.5"]}),
        (["12.400", "1.250"], {"delimiter": ";"}),
        (["12,400", "1,250"], {"way_id": ["1,2", "3,4"]}),
        (["1,5", "2.5", "1.234"], {}),
    ],
)
def test_a_mark_that_nothing_settles_stops(cells, options):
    with pytest.raises(GarnerError, match="decimals or thousands"):
        numbers(cells, **options)


@pytest.mark.parametrize("cells", [["$5", "€5"], ["5 m", "5 ft"], ["12%", "0.3"], ["1", "12.05.2020"], ["1", "1,2,3"]])
def test_mixed_units_and_dates_are_no_numbers(cells):
    with pytest.raises(GarnerError, match="is not a number"):
        numbers(cells)


@pytest.mark.parametrize("as_type", [float, str])
@pytest.mark.parametrize(
    ("real", "codes"),
    [
        ([52000, 61000, 74000], [-666666666, -999999999]),
        ([0.2, 0.4, 0.7], [-999, -99, 99]),
        ([620, 4200, 15100], [-9999]),
        ([-12.5, -9, 3, 24], [-9999, 999.9, float(np.float32(-999.9))]),
        ([1905, 1962, 2020], [9999]),
        ([1, 5], [float(np.finfo(np.float32).min), 1e20, -32768, np.finfo(float).max]),
        ([12, 150, 480, 999], []),
        ([10, 20, 30, 99], []),
        ([-9, 2, 14], []),
        ([-1, 0, 1, 2], []),
        ([-1500, -999, -99, 300], []),
        ([4000, 9999, 15100], []),
    ],
)
def test_codes_far_from_the_values_are_unknown_and_the_rest_stay(real, codes, as_type):
    found = numbers([as_type(value) for value in real + codes])
    np.testing.assert_array_equal(found, real + [NAN] * len(codes))


@pytest.mark.parametrize(
    ("real", "code", "times"),
    [([-15, 4, 30], -99, 1), ([10, 60, 120], 999, 1), ([48000, 74000], -1, 1), (list(range(0, 50000, 500)), 9999, 20)],
)
def test_a_doubtful_code_stops_and_either_answer_is_obeyed(real, code, times):
    cells = real + [code] * times
    with pytest.raises(GarnerError, match=f"--unknown={code}.*--unknown=not:{code}"):
        numbers(cells)
    np.testing.assert_array_equal(numbers(cells, [str(code)]), real + [NAN] * times)
    np.testing.assert_array_equal(numbers(cells, [f"not:{code}"]), cells)


def test_declared_codes_add_to_the_usual_ones_and_all_are_counted():
    parsed = parse_column(pd.Series(["3", "0.0", "See note", "-9999", "-9999", "NA"]), ["0", "see note"])
    values, counts = parsed.numbers("", "")
    np.testing.assert_array_equal(values, [3, *[NAN] * 5])
    assert counts == {"0": 1, "See note": 1, "-9999": 2, "NA": 1}


def test_an_unknown_value_is_no_class():
    text, counts = read_classes(pd.Series(["none", "N", "1", "99", "NA", "-9999", "other"]), ["other"])
    assert (text.dropna().tolist(), counts) == (["none", "N", "1", "99"], {"NA": 1, "-9999": 1, "other": 1})
    assert read_classes(pd.Series(["NA", "EU"]), ["not:NA"])[0].tolist() == ["NA", "EU"]
