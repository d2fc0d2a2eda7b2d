"""Literals that full Milvus misreads, and their other spellings."""

import pytest

from milvus_queue.milvus.filters.literals import (
    fill_templates,
    keys_filter,
    respell_for_full_milvus,
)
from tests.support.samples import memory, numbered, numbered_schema

HAN = "\U00020bb7"
TRUNCATED = "\u0bb7"  # what is left of it in 16 bits
LEAST = -(2**63)


@pytest.mark.parametrize(
    ("text", "respelt"),
    [
        (f'id in ["a","{HAN}野家"]', r'id in ["a","\U00020bb7野家"]'),
        (f"text like '{HAN}%'", r"text like '\U00020bb7%'"),
        (rf'text == "\\{HAN}\"{HAN}"', r'text == "\\\U00020bb7\"\U00020bb7"'),
        (f'm["{HAN}"][0]["{HAN}"] == "{HAN}"', rf'm["{HAN}"][0]["{HAN}"] == "\U00020bb7"'),
        (f'm[0]["{HAN}"] in [["{HAN}"]]', rf'm[0]["{HAN}"] in [["\U00020bb7"]]'),
        (f"id in [{LEAST},1] or x >= {LEAST}", f"id in [({LEAST + 1}-1),1] or x >=({LEAST + 1}-1)"),
    ],
)
def test_wide_han_characters_and_the_least_integer_are_respelt(text, respelt):
    assert respell_for_full_milvus(text) == respelt
    assert respell_for_full_milvus(respelt) == respelt


@pytest.mark.parametrize(
    "text",
    [
        'text == "記憶 🍵"',
        f'text == "x,{LEAST}"',
        f'text =~ r"{HAN}"',
        f"x > {LEAST}.0",
        f'text == "{HAN}',
    ],
)
def test_any_other_text_is_left_as_it_is(text):
    assert respell_for_full_milvus(text) == text


def test_lists_nest_in_a_template():
    assert fill_templates("m == {v}", {"v": [[[1]], []]}) == "m ==  [[[1]],[]]"


def test_full_milvus_reads_the_respelt_text_as_meant(full, name):
    keys = [HAN, TRUNCATED, f'"{HAN}\\', f"記{HAN}憶", "🍵"]
    full.create(name)
    full.admin.insert(name, [memory(key, text=key, meta={"記": key}) for key in keys])

    def found(text):
        rows = full.rows(name, filter=respell_for_full_milvus(text))
        return [row["id"] for row in rows]

    for key in keys:
        assert found(keys_filter("id", [key])) == [key]
        assert found(fill_templates('meta["記"] == {key}', {"key": key})) == [key]
    assert found(f'text like "記{HAN}%"') == [f"記{HAN}憶"]


def test_full_milvus_deletes_the_least_integer_key(full, name):
    full.create(name, numbered_schema())
    full.admin.insert(name, [numbered(LEAST), numbered(LEAST + 1), numbered(1)])

    full.admin.delete(name, filter=respell_for_full_milvus(keys_filter("id", [LEAST, 1])))

    assert [row["id"] for row in full.rows(name)] == [LEAST + 1]
