"""Findings with one cause are one finding. Each case has a near miss, in which the causes differ."""

import pytest

from lightning_gpustats._format import schema
from tests.report.records import allocated, budget, profile, rows, stack, store
from tests.report.support import command, findings

LONG_AGO = schema.Heartbeat(time=1030, every_s=5)
STALL = schema.Stall(stage="train", step=40, phase="forward", since=1000)
CASES = {}


def case(kept, taken):
    def register(write):
        CASES[write.__name__] = write, kept, taken
        return write

    return register


def leaking(left_mib):
    """Each row adds 1,000 MiB. The card has 79,000 MiB, and a step works in 500."""
    return rows(lambda number: allocated(78_500 - left_mib - 1000 * (9 - number)))


def filling(left_mib):
    return rows(lambda n: {"host/private_mib": 2000 + 1000 * n, "host/available_mib": left_mib + 1000 * (9 - n)})


def failure(message, **more):
    return schema.Failure(stage="train", step=100, exception="RuntimeError", message=message, **more)


@case("out-of-memory", "memory-leak")
def a_leak_fills_the_card(folder, is_one):
    report = schema.OomReport(step=100, cause="size", explanation="It asked for 1 GiB.", advice=["Lower the batch."])
    return store(folder, leaking(0 if is_one else 30_000), report, status="failed")


@case("failed", "memory-leak")
def a_leak_fills_the_card_with_no_tracer(folder, is_one):
    return store(folder, leaking(0), failure("CUDA out of memory" if is_one else "shapes differ"), status="failed")


@case("killed", "host-memory")
def the_kernel_kills_a_growing_process(folder, is_one):
    return store(folder, filling(500 if is_one else 30_000), LONG_AGO, status="running")


@case("failed", "host-memory")
def the_kernel_kills_a_worker(folder, is_one):
    message = "DataLoader worker (pid 7) is killed by signal: Killed." if is_one else "shapes differ"
    return store(folder, filling(500), failure(message), status="failed")


@case("failed", "stalled")
def a_collective_times_out(folder, is_one):
    return store(folder, rows(), STALL, failure("Timed out waiting" if is_one else "shapes differ"), status="failed")


@case("failed", "hardware-errors")
def a_card_falls_off_the_bus(folder, is_one):
    error = schema.CardErrorRow(step=99, card=0, kind="xid", xid=79)
    ending = failure("CUDA error", device_error="unspecified launch failure") if is_one else failure("shapes differ")
    return store(folder, rows(), error, ending, status="failed")


@case("thermal-throttling", "slowdown")
def a_card_heats_up(folder, is_one):
    def metrics(number):
        is_hot = number > 10 or not is_one
        clock = {"gpu0/throttle.thermal_pct": 100 * is_hot, "gpu0/clocks.sm_mhz": 990 if is_hot else 1980}
        return {"batch_time/intra_step_ms": 199 if number > 10 else 99, **clock}

    return store(folder, rows(metrics, count=21))


@case("slowdown", "slow-code")
def a_line_gets_slower(folder, is_one):
    logged = rows(lambda n: {"batch_time/intra_step_ms": 199 if n > 10 else 99, "gpu0/utilization.gpu_pct": 5}, 21)
    stacks = [stack(10, 12, mean_step=160 if is_one else 105), stack(21, doing="model", mean_step=105)]
    return store(folder, logged, stacks=stacks, time_budget=budget(training=31))


@case("input-bound", "thread-contention")
def workers_fill_the_cores(folder, is_one):
    cpu_s = {"workers_cpu_s" if is_one else "other_threads_cpu_s": 15}
    use = schema.CoreUse(torch_threads=8, workers=8, wall_s=10, waiting_s=4, **cpu_s)
    logged = rows({"batch_time/inter_step_ms": 50, "batch_time/intra_step_ms": 50, "gpu0/utilization.gpu_pct": 49})
    return store(folder, logged, cpu_cores=2, core_use=use)


@case("busy-thread", "input-bound")
def a_thread_holds_up_the_loader_too(folder, is_one):
    logged = rows({"batch_time/inter_step_ms": 50, "batch_time/intra_step_ms": 50, "gpu0/utilization.gpu_pct": 9})
    in_loader = stack(5, 7, "data", "thread", "poll") if is_one else stack(5, 30, "data", function="load")
    stacks = [stack(4, 7, doing="thread", function="poll"), stack(1, doing="model"), in_loader]
    return store(folder, logged, stacks=stacks, time_budget=budget(training=5, data=5))


def beside_a_writer(folder, is_one, bucket):
    """A line takes 20% of each batch, and the wait for TensorBoard's thread 40%."""
    writer = (schema.StackFrame("tensorboard/summary/writer/record_writer.py", 39, "RecordWriter.write", True),)
    line = stack(2, 12, bucket, inside="torch.SummaryWriter.add_histogram" if is_one else "json.loads")
    stacks = [line, stack(4, doing="thread", frames=writer), stack(4, doing="model")]
    spent = budget(training=10) if bucket == "training" else budget(training=8, hooks=2)
    return store(folder, rows(), stacks=stacks, time_budget=spent, accelerator="cpu", devices=[])


@case("slow-code", "busy-thread")
def the_step_logs_more_than_the_writer_can_take(folder, is_one):
    return beside_a_writer(folder, is_one, "training")


@case("slow-hook", "busy-thread")
def a_hook_logs_more_than_the_writer_can_take(folder, is_one):
    return beside_a_writer(folder, is_one, "hooks")


@pytest.mark.parametrize("name", CASES)
def test_findings_with_one_cause_are_one_finding(name):
    write, kept, taken = CASES[name]

    one, two = findings(write("one", True)), findings(write("two", False))
    assert taken not in one
    assert taken in [finding["id"] for finding in one[kept]["includes"]]
    assert {kept, taken} <= two.keys()


@pytest.mark.parametrize("bucket", ["training", "hooks"])
def test_heavy_logging_is_told_to_log_less_and_gains_at_least_its_threads_time(bucket):
    [finding] = findings(beside_a_writer("run", True, bucket)).values()

    assert finding["advice"] == ["Log fewer values in step, or only every few steps."]
    assert (finding["place"]["line"], finding["max_speedup"]) == (12, pytest.approx(1 / 0.6))
    assert "own thread takes 40% of each batch" in finding["explanation"]


def test_a_leak_that_ended_the_run_gives_the_advice_and_no_forecast():
    folder = a_leak_fills_the_card("run", True)

    [finding] = findings(folder).values()
    assert finding["title"] == "The run ran out of memory at step 100: memory keeps growing"
    assert "detach()" in finding["advice"][0]
    text = " ".join(command("report", folder).out.split())
    assert [words for words in ("will be full", "Lower the batch") if words in text] == []


def test_a_failure_keeps_its_traceback_when_its_cause_gives_the_advice():
    [finding] = findings(a_leak_fills_the_card_with_no_tracer("run", True)).values()

    assert "detach()" in finding["advice"][0]
    assert finding["advice"][-1] == "The traceback is in gpustats/failure-rank0.json."


def test_a_leak_whose_holder_the_failed_step_found_is_said_once():
    leak = schema.Leak(holder="self.outputs", kind="attribute", gained_bytes=2**30, steps=10)
    report = schema.OomReport(step=100, cause="growth", leak=leak, explanation="It grew.", advice=["Clear it."])

    [finding] = findings(store("run", leaking(0), report, status="failed")).values()
    assert (finding["id"], finding["explanation"], finding["advice"]) == ("out-of-memory", "It grew.", ["Clear it."])


def test_a_run_that_was_killed_in_a_stall_is_told_of_the_stall():
    [finding] = findings(store("run", rows(), STALL, LONG_AGO, status="running")).values()

    assert finding["title"] == "The run had stalled at step 40, in forward, and was then killed"
    assert "stall-rank0.json" in finding["advice"][-1]


def test_the_wait_for_a_slow_rank_is_not_also_called_communication():
    lagging = {"ranks/slowest": 1, "ranks/slowest_lag_ms": 30, "ranks/own_backward_ms_max": 50}
    folder = store(
        "run", rows(lagging), profile(communication=30), world_size=2, time_budget=budget(training=7, ranks=3)
    )

    [finding] = findings(folder).values()
    assert [finding["id"], *(entry["id"] for entry in finding["includes"])] == [
        "straggler",
        "exposed-communication",
        "lost-time",
    ]


def test_a_finding_that_another_took_in_is_not_called_fixed():
    before, after = store("before", leaking(0)), a_leak_fills_the_card("after", True)

    text = command("compare", before, after).out
    assert "In both: memory-leak" in text
    assert "Gone in B" not in text


@pytest.mark.parametrize(("cause", "is_denied"), [("fragmentation", False), ("size", True)])
def test_the_page_does_not_deny_the_cause_of_running_out(tmp_path, cause, is_denied):
    command("report", store("run", rows(), schema.OomReport(cause=cause), status="failed"), "--html", "page.html")

    passed = (tmp_path / "page.html").read_text().partition("No sign of")[2].partition("</p>")[0]
    assert ("fragmentation" in passed) == is_denied
