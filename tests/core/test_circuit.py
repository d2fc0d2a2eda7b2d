from milvus_queue.core.circuit import LONGEST_PROBE_S, Circuit, backoff_s


def failed(times, threshold=5):
    circuit = Circuit()
    for _ in range(times):
        circuit.failed(threshold)
    return circuit


def test_it_opens_on_the_fifth_failure_in_a_row():
    assert [failed(times).state for times in (4, 5)] == ["closed", "open"]


def test_a_success_starts_the_count_afresh():
    circuit = failed(4)
    circuit.succeeded()
    circuit.failed(5)
    assert circuit == failed(1)


def test_a_probe_closes_it_or_opens_it_again_whatever_the_threshold_is_by_then():
    circuit = failed(5)
    circuit.probing()
    assert circuit.state == "half-open"
    circuit.failed(100)
    assert circuit.state == "open"
    circuit.probing()
    circuit.succeeded()
    assert circuit == Circuit()


def test_probing_leaves_a_closed_circuit_closed():
    circuit = failed(1)
    circuit.probing()
    assert circuit.state == "closed"


def test_back_off_doubles_up_to_its_cap_and_jitter_takes_off_up_to_half():
    assert [backoff_s(n, 1, 5, chance=0) for n in (1, 2, 3, 4, 10**9)] == [1, 2, 4, 5, 5]
    assert backoff_s(3, 1, 5, chance=1) == 2


def test_probes_stay_frequent_however_long_the_outage():
    assert Circuit("open", 10**9).probe_delay_s(0) == LONGEST_PROBE_S < 3
