"""Edits to the config file under a running daemon."""

from tests.support.waiting import wait_until


def test_edits_apply_live_and_a_bad_one_is_reported_and_changes_nothing(daemons, standin):
    daemon = daemons(standin, {"queue": {"max_pending": 10}})
    queue, config = daemon.client(), daemon.config_path

    def expect(holds):
        return wait_until(lambda: holds(status := queue.status()) and status, 30)

    daemon.configure({"queue": {"max_pending": 20}, "admission": {"disabled": True}})
    expect(lambda status: status["max_pending"] == 20 and status["admission"]["reads"]["disabled"])

    good = config.read_text()
    config.write_text(good.replace("= 20", "= 30") + "capacty = 1\n")
    status = expect(lambda status: "capacty" in str(status["problems"]))
    assert status["max_pending"] == 20 and status["admission"]["writes"]["disabled"]

    config.unlink()
    assert expect(lambda status: "No such file" in str(status["problems"]))["max_pending"] == 20

    daemon.configure({"queue": {"max_pending": 40}, "journal": {"roll_cycle": "daily"}})
    expect(lambda status: status["max_pending"] == 40 and status["healthy"])
    assert daemon.logs("the config file was applied")[-1]["needs_restart"] == ["journal.roll_cycle"]
