"""Columns as people save them are read as the clean ones, or named."""

import io

import numpy as np
import pandas as pd
import pytest

from pyro_empatch.estimators.table import Reader

random = np.random.default_rng(0)
TIMES = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 30_000, 200), "h")
CLEAN = pd.DataFrame(
    {
        "area": random.uniform(500, 5000, 200).round(2),
        "rooms": random.integers(1, 5, 200),
        "town": random.choice(["Ayr", "St Ives", "Ely"], 200),
        "sold": TIMES,
        "garden": random.random(200) < 0.5,
    }
)
CLEAN.loc[::9, ["area", "sold"]] = None


def read(frame, new=None):
    return Reader(frame, None, None)(frame if new is None else new)


def spelt(name, function):
    return CLEAN.assign(**{name: CLEAN[name].map(function, na_action="ignore")})


SAME = {
    "csv": lambda: pd.read_csv(io.StringIO(CLEAN.to_csv(index=False)), dtype=str),
    "thousands": lambda: spelt("area", "{:,.2f}".format),
    "money": lambda: spelt("area", " ${:,.2f}".format),
    "decimal commas": lambda: spelt("area", lambda v: str(v).replace(".", ",")),
    "german": lambda: spelt("area", lambda v: f"{v:,}".translate(str.maketrans(",.", ".,"))),
    "french": lambda: spelt("area", lambda v: f"{v:,} €".replace(",", "\xa0").replace(".", ",")),
    "a word for missing": lambda: CLEAN.astype(object).fillna("n/a"),
    "capitals": lambda: spelt("town", str.upper),
    "spaces": lambda: spelt("town", lambda v: f" {v.replace(' ', '  ')}\t"),
    "day first": lambda: spelt("sold", "{:%d.%m.%Y %H:%M}".format),
    "month first": lambda: spelt("sold", "{:%m/%d/%y %I:%M %p}".format),
    "month names": lambda: spelt("sold", "{:%d %B %Y %H:%M}".format),
}


@pytest.mark.parametrize("name", SAME)
def test_another_spelling_reads_as_the_clean_column_in_fit_and_afterwards(name):
    other, wanted = SAME[name](), read(CLEAN)
    for table in (read(other), read(CLEAN, other), read(other, CLEAN)):
        np.testing.assert_array_equal(table.numbers, wanted.numbers)
        np.testing.assert_array_equal(table.codes, wanted.codes)


def column(*values):
    return pd.DataFrame({"c": list(values) * 10})


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        (["950", "1,200", "12,34,567"], [950, 1200, 1_234_567]),
        (["(3.5)", "−2", "1e3"], [-3.5, -2, 1000]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["8:30", "13:05"], [30_600, 47_100]),
        ([998, 999, 1000], [998, 999, 1000]),
    ],
)
def test_numbers(values, wanted):
    np.testing.assert_array_equal(read(column(*values)).numbers[: len(values), 1], wanted)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'c', '01/02/2024' may begin with the day or the month"),
        (["13/02/2024", "14/02/2024", "02/13/2024"], "'c' must hold dates.* '02/13/2024'"),
        (["950", "1.200"], "'c', '1.200' may have decimals or thousands"),
    ],
)
def test_an_ambiguous_column_is_named(values, message):
    with pytest.raises(ValueError, match=message):
        read(column(*values))


def test_distinct_codes_stay_distinct():
    assert len(set(read(column("01", "1", "001")).codes[:, 0])) == 3
    assert len(set(read(column("1" * 19 + "2", "1" * 20)).codes[:, 0])) == 2
    assert len(set(read(column("a", "A", "b")).codes[:, 0])) == 3


def test_a_code_whose_zeros_a_reader_dropped_is_found():
    fitted = column("01234", "90210")
    np.testing.assert_array_equal(read(fitted, column(1234, 90210)).codes, read(fitted).codes)


def test_a_dates_parts():
    parts = read(column("2021-03-01 18:00", "2023-03-01 06:00")).numbers[:2, 1:]
    np.testing.assert_array_equal(parts[:, 0], [18687, 19417])
    assert parts[:, 1:8].argmax(1).tolist() == [0, 2]  # A Monday and a Wednesday.
    np.testing.assert_allclose(parts[:, [8, 11]], [[0.75, 2 / 12], [0.25, 2 / 12]])


def test_times_are_read_on_the_fitted_zones_clock():
    local = pd.DataFrame({"at": TIMES.tz_localize("UTC").tz_convert("America/New_York")})
    naive = local.assign(at=local["at"].dt.tz_localize(None))
    in_utc = local.assign(at=local["at"].dt.tz_convert("UTC"))
    for table in (read(local), read(local, in_utc), read(local.astype(str)), read(local, naive)):
        np.testing.assert_array_equal(table.numbers, read(naive).numbers)
    with pytest.raises(ValueError, match="'at' has times with a zone"):
        read(naive, local)


def test_a_column_that_was_empty_is_ignored_whatever_it_holds_later():
    table = read(CLEAN.assign(notes=None), CLEAN.assign(notes="damp"))
    np.testing.assert_array_equal(table.numbers, read(CLEAN).numbers)


def test_free_text_is_named_and_ignored():
    names = ["".join(random.choice(list("abcdefgh"), 12)) for _ in range(200)]
    with pytest.warns(UserWarning, match="'notes' has a new value in every row"):
        table = read(CLEAN.assign(notes=names))
    np.testing.assert_array_equal(table.codes, read(CLEAN).codes)


@pytest.mark.parametrize("form", ["{} kg", "r{}", "{}k", "week {}"])
def test_distinct_text_with_digits_is_refused_by_name(form):
    with pytest.raises(ValueError, match="'c' has mostly distinct values"):
        read(pd.DataFrame({"c": [form.format(number) for number in range(60)]}))


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        (["5%", "7%"], [0.05], "'c' is in plain numbers"),
        (["$5", "$7"], ["€5"], "'c' is in €"),
        ([950, 1200], ["1.200", "3,5"], "'c'"),
    ],
)
def test_a_column_is_never_read_by_its_batch_or_in_other_units(fitted, new, message):
    with pytest.raises(ValueError, match=message):
        read(column(*fitted), column(*new))


@pytest.mark.parametrize("value", [-999, 999, 9999, 1e20])
def test_no_value_is_taken_for_a_fill_value(value):
    prices = [*range(10, 40), value, value]
    np.testing.assert_array_equal(read(pd.DataFrame({"price": prices})).numbers[:, 1], prices)


def test_a_column_of_dates_may_go_beyond_the_range_of_nanoseconds():
    days = ["2021-03-01", "9999-12-31", "2023-03-01"]
    typed = pd.DataFrame({"c": np.array(days * 10, "datetime64[s]")})
    numbers = read(typed).numbers
    np.testing.assert_array_equal(numbers[:3, 1], [18687, 2_932_896, 19417])
    np.testing.assert_array_equal(numbers, read(column(*days)).numbers)
