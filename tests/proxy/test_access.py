"""The daemon's Milvus rights go only to holders of its token, and beyond loopback only by TLS."""

import pytest
from grpc import StatusCode

from milvus_queue import QueueError
from milvus_queue.core.settings import BadSetting
from milvus_queue.process.launch import Launch
from milvus_queue.process.settings import Sources
from tests.proxy.rig import AT_ONCE, degraded, fails_with, ids
from tests.support.certificate import make_certificate
from tests.support.daemon import to_toml
from tests.support.process import ExitedEarly
from tests.support.raw import Raw, authorization, upsert_request
from tests.support.samples import memories_schema, memory
from tests.support.standin import ECHO, ECHO_STREAM
from tests.support.waiting import wait_until

TOKEN = "ann:s3cret-wörd"
WITH_TOKEN = {"MILVUS_QUEUE_TOKEN": TOKEN}
WRITE = upsert_request("memories", memories_schema(), [memory("stranger")])


def assert_turned_away(raw, *how):
    for attempt in (
        lambda: raw.call("Upsert", WRITE),
        lambda: raw.call("Connect"),
        lambda: raw.call("DescribeCollection", collection_name="memories"),
        lambda: raw.call("DropCollection", collection_name="memories"),
        lambda: raw.channel.unary_unary(ECHO)(b"", metadata=raw.metadata),
        lambda: next(raw.channel.stream_stream(ECHO_STREAM)(iter([b""]), metadata=raw.metadata)),
    ):
        with fails_with(*how):
            attempt()


@pytest.mark.parametrize("checked", [True, False], ids=["by Milvus", "by the daemon alone"])
def test_only_holders_of_the_token_get_in_and_it_is_never_written_down(rigs, standins, checked):
    rig = rigs(standins(token=TOKEN if checked else None), settings=AT_ONCE, env=WITH_TOKEN)
    rig.port.token = TOKEN
    refused = StatusCode.UNAUTHENTICATED, "auth check failure" if checked else "same token"
    unchecked = StatusCode.DEADLINE_EXCEEDED, "only Milvus can check it"
    strangers = [rig.port.raw(token=token) for token in (None, "wrong", TOKEN[:-1], TOKEN + "x")]
    rig.client.upsert(rig.port.create("memories"), memory("a"))
    for raw in strangers:
        assert_turned_away(raw, *refused)
    with rig.outage():
        for raw in strangers:
            assert_turned_away(raw, *unchecked if checked else refused)
        user, password = TOKEN.split(":")
        rig.port.client(token="", user=user, password=password).upsert("memories", memory("b"))
    assert ids(rig.port.rows("memories")) == ["a", "b"]
    status = str(rig.daemon.status()).encode()
    rig.daemon.stop()
    files = [path for path in rig.daemon.home.rglob("*") if path.is_file()]
    assert {"catalog", "rights", "daemon.log"} < {path.name for path in files}
    for content in (status, *(path.read_bytes() for path in files)):
        assert b"s3cret" not in content
        assert authorization(TOKEN).encode() not in content


def test_nothing_is_queued_when_milvus_wants_a_token_that_the_daemon_lacks(rigs, standins):
    rig = rigs(standins(token=TOKEN), settings=AT_ONCE)
    rig.milvus.create("memories")
    assert rig.port.raw().code("Upsert", WRITE) == 0  # under the caller's own token
    assert ids(rig.milvus.rows("memories")) == ids(rig.port.rows("memories")) == ["stranger"]
    assert_turned_away(rig.port.raw(token=None), StatusCode.UNAUTHENTICATED)
    with rig.outage():
        rig.daemon.stop()
        rig.daemon.start()
        with degraded():
            rig.port.raw().call("Upsert", WRITE)
        with pytest.raises(QueueError, match="token_file"):
            rig.daemon.client().upsert("memories", memory("a"))
    assert rig.daemon.status()["pending"] == 0


def test_writes_are_refused_once_milvus_begins_to_want_a_token(rigs, standin):
    rig = rigs(standin)
    rig.port.create("memories")
    standin.token = TOKEN
    wait_until(lambda: not rig.daemon.status()["healthy"])
    with fails_with(StatusCode.UNAUTHENTICATED):
        rig.port.raw().call("Upsert", WRITE)
    assert rig.accepted() == 0
    standin.token = None
    wait_until(lambda: rig.daemon.status()["healthy"])
    assert rig.port.raw().code("Upsert", WRITE) == 0


def test_tls_works_on_both_sides_and_plain_callers_get_nowhere(daemons, standins, tmp_path):
    standin, own = standins(token=TOKEN, tls=True), make_certificate()
    standin.create("memories")
    cert_file, key_file = own.write(tmp_path)
    (tmp_path / "ca.pem").write_bytes(standin.certificate.pem)
    settings = {
        "milvus": {"ca_file": tmp_path / "ca.pem"},
        "port": {"cert_file": cert_file, "key_file": key_file},
    }
    daemon = daemons(standin, settings, port=True, env=WITH_TOKEN)
    with Raw(daemon.port_uri, token=TOKEN) as plain, fails_with(StatusCode.UNAVAILABLE):
        plain.call("Upsert", WRITE)
    daemon.port_uri = daemon.port_uri.replace("http", "https")
    client = daemon.milvus_client(token=TOKEN, server_pem_path=str(cert_file))
    client.upsert("memories", memory("a"))
    assert ids(client.query("memories", 'id != ""')) == ["a"]


def test_a_milvus_with_an_untrusted_certificate_is_sent_nothing(daemons, standins):
    standin = standins(token=TOKEN, tls=True)
    daemon = daemons(standin, AT_ONCE, port=True, env=WITH_TOKEN)
    with degraded("CERTIFICATE_VERIFY_FAILED"):
        daemon.milvus_client(token=TOKEN).list_collections()
    assert standin.calls == []


def test_a_key_that_does_not_fit_its_certificate_stops_the_start(daemons, standin, tmp_path):
    cert_file, key_file = make_certificate().write(tmp_path)
    key_file.write_bytes(make_certificate().key_pem)
    with pytest.raises(ExitedEarly) as caught:
        daemons(standin, {"port": {"cert_file": cert_file, "key_file": key_file}}, port=True)
    assert "certificate and key do not match" in caught.value.log
    assert "Traceback" not in caught.value.log


def prepare(directory, listen, *, token, tls):
    """The check comes before anything is bound, so these tests open no socket."""
    port = {"listen": listen}
    if tls:
        port["cert_file"], port["key_file"] = make_certificate().write(directory)
    config = directory / "config.toml"
    config.write_text(to_toml({"milvus": {"uri": "embedded"}, "port": port}))
    sources = Sources(config, environment=WITH_TOKEN if token else {})
    return Launch.prepare(directory, directory.with_name("s"), sources)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "0", "127.0.0.1.example"])
def test_beyond_loopback_the_port_needs_both_a_token_and_tls(tmp_path, host):
    for token, tls in ((False, False), (True, False), (False, True)):
        with pytest.raises(BadSetting, match=r"refusing to listen.*token.*TLS"):
            prepare(tmp_path, f"{host}:19531", token=token, tls=tls)
    assert prepare(tmp_path, f"{host}:19531", token=True, tls=True).port_tls


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.8.8", "[::1]", "localhost"])
def test_on_loopback_the_port_needs_neither(tmp_path, host):
    assert prepare(tmp_path, f"{host}:19531", token=False, tls=False).port_tls is None


def test_a_printed_launch_shows_no_secret(tmp_path):
    shown = repr(prepare(tmp_path, "127.0.0.1:19531", token=True, tls=True))
    assert "s3cret" not in shown
    assert "PRIVATE KEY" not in shown
