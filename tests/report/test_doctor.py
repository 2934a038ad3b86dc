import json
import os
import time

import msgspec
import pytest

from lightning_gpustats._cli.doctor import Examination
from lightning_gpustats._report.render.terminal import Screen
from tests.report.support import command, refusal
from tests.support import ROOT


def as_text(checkup):
    msgspec.convert(checkup, Examination).show(screen := Screen())
    return " ".join(screen.render().split())


@pytest.mark.slow
def test_with_no_card_it_says_what_still_works(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    result = command("doctor")
    assert result.status == 0
    assert "no NVML readings" in result.out
    assert 'peak_tflops="measure"' in result.out


def test_a_bad_timeout():
    assert "--timeout" in refusal("doctor", "--timeout", "nan")


def test_a_child_that_crashes_is_quoted_and_other_json_is_not_taken_for_its_answer(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("print('{}'); raise OSError('libcuda is broken')")
    monkeypatch.syspath_prepend(tmp_path)

    result = command("doctor", "--json")

    assert (result.status, json.loads(result.out)["problems"]) == (
        1,
        ["torch failed to start: OSError: libcuda is broken"],
    )


def plant(tmp_path, monkeypatch, *lines):
    """Run these lines as the process that looks at the hardware starts."""
    site = ROOT / "tests" / "simgpu" / "site" / "sitecustomize.py"
    (tmp_path / "sitecustomize.py").write_text(
        "\n".join([f"exec(open({str(site)!r}).read())", "import simgpu", *lines])
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")


@pytest.mark.simulator
def test_it_maps_cuda_to_nvml_and_gets_past_a_reading_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGPU_COUNT", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    plant(tmp_path, monkeypatch, "simgpu.fault('nvmlDeviceGetEnforcedPowerLimit', 0, 600_000)")

    result = command("doctor", "--json")

    checkup = json.loads(result.out)
    cards = checkup["cards"]
    assert [(card["index"], card["nvml_index"]) for card in cards] == [(0, 2), (1, 0)]
    assert [card["readings"]["temperature.gpu_c"] for card in cards] == [42, 40]
    assert cards[0]["missing"] == {"power.limit_w": "the call hangs", "fan.speed_pct": "Not Supported"}
    assert cards[0]["peak_tflops"]["bf16"] == pytest.approx(989, abs=1)
    assert (result.status, checkup["problems"][0]) == (1, "NVML hangs on gpu0's power.limit_w.")
    assert "NVML card 2, matched by UUID" in as_text(checkup)


@pytest.mark.simulator
def test_a_mig_slice_of_an_unknown_card(monkeypatch):
    monkeypatch.setenv("SIMGPU_MIG", "3")
    monkeypatch.setenv("SIMGPU_NAME", "NVIDIA Z9")

    result = command("doctor")

    text = " ".join(result.out.split())
    assert result.status == 0
    assert "a MIG slice of card 0" in text
    assert "Missing utilization.gpu_pct" in text
    assert "Peak unknown" in text


@pytest.mark.simulator
def test_a_driver_that_hangs_while_cuda_starts_does_not_hang_doctor(tmp_path, monkeypatch):
    plant(tmp_path, monkeypatch, "simgpu.fault('*', 0, 600_000)")
    started = time.monotonic()

    result = command("doctor", "--timeout", "1")

    assert (result.status, time.monotonic() - started < 300) == (1, True)
    assert result.out.startswith("CUDA did not answer within 1 s.")
