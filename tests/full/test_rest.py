"""REST through the port, beside the same requests straight to a full Milvus, which has v1 only."""

from tests.support.proxy import Proxy
from tests.support.rest import Rest
from tests.support.samples import numbered, numbered_schema, vector
from tests.support.waiting import wait_until


def test_v1_passes_through_and_v2_rows_outlast_an_outage(daemons, fulls, name):
    guarded = fulls(auth=True)
    guarded.create(name, numbered_schema())
    with Proxy(guarded) as network:
        daemon = daemons(network, port=True, env={"MILVUS_QUEUE_TOKEN": guarded.token})
        port, direct = (Rest(uri, guarded.token) for uri in (daemon.port_uri, guarded.uri))

        def v1(rest, route, **body):
            return rest.send("POST", f"/v1/vector/{route}", {"collectionName": name, **body})

        def v2(route, **body):
            return port.post(f"entities/{route}", collectionName=name, **body)

        assert v1(port, "insert", data=[numbered(1)]).json["data"]["insertCount"] == 1
        assert v2("upsert", data=[numbered(2)])["code"] == 0
        network.down()
        wait_until(lambda: daemon.status()["circuit"] != "closed")
        assert v2("insert", data=[numbered(2**63 - 2, x=7)])["code"] == 0
        assert v2("delete", filter="id in [2]")["code"] == 0
        network.heal()
        found = v2("query", filter="id > 0", outputFields=["x"])
        assert found["data"] == [{"id": 1, "x": 0}, {"id": 2**63 - 2, "x": 7}]

        daemon.wait_drained(60)
        wait_until(lambda: len(v1(direct, "query", filter="id > 0").json["data"]) == 2)
        for ask in (
            lambda rest: v1(rest, "get", id=[1, 2**63 - 2]),
            lambda rest: v1(rest, "search", vector=vector(1)),
            lambda rest: v1(rest, "query", filter="id >"),
            lambda rest: v1(rest, "insert", data=[{"id": 3}]),
            lambda rest: rest.send("GET", f"/v1/vector/collections/describe?collectionName={name}"),
            lambda rest: rest.v2("collections/list", {}),
        ):
            through, straight = ask(port), ask(direct)
            assert (through.status, through.body) == (straight.status, straight.body)
        stranger = [v1(Rest(uri), "get", id=1) for uri in (daemon.port_uri, guarded.uri)]
        assert [(reply.status, reply.json["code"]) for reply in stranger] == [(401, 1800)] * 2

        assert v2("upsert", data=[numbered(4)])["code"] == 0
        assert v1(port, "collections/drop").json["code"] == 200
        assert v2("upsert", data=[numbered(5)])["code"] == 100
        status = daemon.status()
        assert (status["pending"], status["dead"]) == (0, 0)
