"""Where settings come from, and what a mistake in one is told."""

import pytest

from milvus_queue.core.settings import BadSetting
from milvus_queue.process.settings import Sources

URI = '[milvus]\nuri = "embedded"\n'


@pytest.fixture
def sources(tmp_path):
    def make(text=URI, flags=None, **variables):
        (file := tmp_path / "config.toml").write_bytes(text.encode(errors="surrogateescape"))
        return Sources(file, flags or {}, {f"MILVUS_QUEUE_{k}": v for k, v in variables.items()})

    return make


def test_flags_override_variables_which_override_the_file(sources):
    text = URI + '[port]\nlisten = "a:1"\n[http]\nlisten = "a:1"\n[drain]\nconcurrency = 2'
    flags = {"port": {"listen": "c:3"}, "http": {"listen": None}}
    found = sources(text, flags, PORT_LISTEN="b:2", HTTP_LISTEN="b:2", DRAIN_CONCURRENCY="").load()
    assert (found.port.listen, found.http.listen, found.drain.concurrency) == ("c:3", "b:2", 2)


def test_variables_are_read_as_their_settings_types(sources):
    found = sources(
        ADMISSION_DISABLED="true",
        QUEUE_MAX_PENDING="5",
        DRAIN_TIMEOUT="2 min",
        JOURNAL_MIN_FREE="1GiB",
        PORT="tcp://cluster:80",  # Kubernetes sets these for a service of our name
        SERVICE_HOST="cluster",
    ).load()
    assert (found.admission.disabled, found.queue.max_pending) == (True, 5)
    assert (found.drain.timeout, found.journal.min_free) == (120, 1 << 30)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "needs uri under [milvus]"),
        ('uri = "embedded"', "the nearest is [milvus] uri"),
        (URI + "[queue]\nmax_pendng = 1", "the nearest is [queue] max_pending"),
        (URI + "[drian]\ntimeout = 1", "the nearest is [drain] timeout"),
        (URI + "[queue]\nmax_pending = 0", "queue.max_pending"),
        (URI + "[queue]\nmax_pending = true", "queue.max_pending"),
        (URI + '[drain]\ntimeout = "0s"', "longer than 0"),
        (URI + "[drain]\ntimeout = 15s", "line 4"),
        (URI + '[journal]\nmin_free = "lots"', "20GB"),
        (URI + '[journal]\nroll_cycle = "weekly"', "half-hourly"),
        (URI + "[journal]\ndir = 5", "a path"),
        (URI + '[port]\nlisten = "19531"', "HOST:PORT"),
        (URI + "# \udce9", "UTF-8"),
        ('[milvus]\nuri = "milvus.db"', "http://HOST:PORT"),
    ],
)
def test_a_mistake_in_the_file_names_the_file_and_the_way_on(sources, text, hint):
    with pytest.raises(BadSetting, match=r"config\.toml") as caught:
        sources(text).load()
    assert hint in str(caught.value)


@pytest.mark.parametrize("variable", ["DRAIN_TIMEOUT", "DRAIN_TIMOUT"])
def test_a_mistake_in_a_variable_is_not_blamed_on_the_file(sources, variable):
    with pytest.raises(BadSetting, match="MILVUS_QUEUE_DRAIN_TIMEOUT") as caught:
        sources(**{variable: "soon"}).load()
    assert "config.toml" not in str(caught.value)


def test_a_password_in_the_uri_is_refused_and_not_repeated(sources):
    with pytest.raises(BadSetting) as caught:
        sources(MILVUS_URI="http://root:hunter2@milvus").load()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("uri", ["localhost:19530", "tcp://127.0.0.1", "HTTP://LocalHost:19530/"])
def test_one_milvus_has_one_spelling(sources, uri):
    assert sources(MILVUS_URI=uri).load().milvus.uri == "http://127.0.0.1:19530"


def test_the_token_is_the_variable_else_the_file_beside_the_config_else_the_credential(
    sources, tmp_path
):
    def token(text, **variables):
        given = sources(text, **variables)
        given.environment["CREDENTIALS_DIRECTORY"] = str(tmp_path)
        return given.token(given.load())

    named = "\ufeff" + URI + 'token_file = "secret"\r\n'
    (tmp_path / "secret").write_text("\ufefffrom file\r\n")
    (tmp_path / "token").write_text("credential\n")
    assert token(named, TOKEN="variable") == "variable"
    assert token(named) == "from file"
    assert token(URI) == "credential"
    (tmp_path / "token").write_text("\n")  # the unit's stand-in for a missing file
    assert token(URI) is None
    (tmp_path / "secret").write_text("saved by Notepad", "utf-16")
    with pytest.raises(BadSetting, match="UTF-8"):
        token(named)


def test_serve_refuses_a_bad_setting_before_it_touches_its_directory(daemons):
    daemon = daemons(settings={"drain": {"timeout": "soon"}}, start=False).start(wait=False)
    assert daemon.wait() == 78 and not daemon.dir.exists()
    assert "drain.timeout" in daemon.logs("cannot serve")[0]["reason"]
