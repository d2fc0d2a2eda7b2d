"""Filters, paging and search."""

import pytest

from tests.support.samples import memory, numbered, numbered_schema, vector

ROWS = [
    memory("a", text="green tea", rank=1, meta={"tags": ["hot"], "n": 1}, mood="calm"),
    memory("b", text="black tea", rank=2, meta={"n": 2}, mood="glad"),
    memory("c", text="coffee"),
]

FILTERS = {
    "id == 'a'": "a",
    'id > "a"': "bc",
    'id not in ["a", "c"]': "b",
    "rank >= 1 and rank < 2": "a",
    "rank > -1 && (id == 'b' || id == 'c')": "b",
    "not (rank == 1)": "b",
    "rank is null": "c",
    'text like "%tea"': "ab",
    'meta["n"] == 2': "b",
    'json_contains(meta["tags"], "hot")': "a",
    'mood in ["calm"] or text == "coffee"': "ac",
}


def pairs(**params):
    return [{"key": key, "value": str(value)} for key, value in params.items()]


def test_filters_pick_the_same_rows_everywhere(milvus, client, name):
    milvus.create(name)
    client.upsert(name, ROWS)
    picked = {
        text: "".join(
            sorted(row["id"] for row in client.query(name, text, consistency_level="Strong"))
        )
        for text in FILTERS
    }
    assert picked == FILTERS


@pytest.mark.parametrize("text", ["id ==", "id in ['it's']", "id == 1", 'id == "\\q"', "rank"])
def test_a_bad_filter_is_refused(milvus, raw, name, text, expect):
    milvus.create(name)
    assert raw.code("Delete", collection_name=name, expr=text) == expect(full=1100, lite=6)


@pytest.mark.parametrize("text", ["1 < rank <= 2", "rank % 2 == 0"])
def test_chained_ranges_and_modulo_parse(milvus, raw, name, text, expect):
    milvus.create(name)
    assert raw.code("Query", collection_name=name, expr=text) == expect(full=0, lite=6)


def test_a_page_holds_the_lowest_keys_in_order(milvus, client, raw, name, expect):
    milvus.create(name, numbered_schema())
    client.insert(name, [numbered(key) for key in (5, 3, 9, 1, 7)])

    def page(**params):
        query = {"expr": "id > 1", "output_fields": ["id"], "query_params": pairs(**params)}
        return (
            raw.call("Query", collection_name=name, **query).fields_data[0].scalars.long_data.data
        )

    assert page(limit=3, iterator=True) == [3, 5, 7]
    assert page(limit=3) == expect(full=[3, 5, 7], lite=[5, 3, 9])


def test_a_page_is_capped(milvus, raw, name, expect):
    milvus.create(name)
    assert raw.code("Query", collection_name=name, query_params=pairs(limit=16_384)) == 0
    too_far = pairs(limit=16_384, offset=1)
    assert raw.code("Query", collection_name=name, query_params=too_far) == expect(
        full=1100, lite=0
    )


def test_a_read_needs_a_loaded_collection(milvus, client, raw, name):
    milvus.create(name)
    client.release_collection(name)
    assert raw.code("Query", collection_name=name, expr='id == "a"') == 101
    client.load_collection(name)
    assert client.get(name, ["a"]) == []


def test_search_puts_the_nearest_first(milvus, client, name):
    milvus.create(name)
    client.upsert(name, ROWS)
    options = {"limit": 2, "output_fields": ["text", "mood"], "consistency_level": "Strong"}
    near_a, near_b = client.search(name, [vector("a"), vector("b")], **options)
    assert [len(near_a), near_a[0]["id"], near_a[0]["distance"]] == [2, "a", 0]
    assert (near_b[0]["entity"]["text"], near_b[0]["entity"]["mood"]) == ("black tea", "glad")
