"""doctor's GPU checks, on the fake driver and a made-up /dev. None of this is a GPU result."""

import json

import pytest

from tests.ctl.findings import doctor, found, tree
from tests.ctl.support import output, shared_library
from tests.daemon.launchers import seeing
from tests.harness import on_fake_driver

NODES = dict.fromkeys(["nvidiactl", "nvidia0", "nvidia1", "nvidia-uvm", "nvidia-uvm-tools"], "")
CHANNEL = "nvidia-caps-imex-channels/channel0"
NO_DEVICE, NOT_READY, MISMATCH = 100, 802, 803
# Root in a namespace could open anything.
HUMBLE = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]

NVML = """
#include <stdlib.h>
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) { *device = 0; return !*id; }
int nvmlDeviceGetPersistenceMode(void* device, int* mode) {
  static int asked;
  *mode = getenv("MODES")[asked++] - '0';
  return *mode > 1;
}
"""


@pytest.mark.parametrize(
    ("vendor", "kind", "status"),
    [("0x10de", "0x030200", "warning"), ("0x10de", "0x068000", "ok"), ("0x8086", "0x030000", "ok")],
)
def test_no_gpu_is_no_fault_unless_the_bus_has_one(daemon, tmp_path, vendor, kind, status):
    bus = tree(tmp_path / "bus", {"pci/devices/0/vendor": vendor, "pci/devices/0/class": kind})
    env = on_fake_driver(init_result=NO_DEVICE)
    checks = doctor(daemon, env=env, prefix=seeing(bus, "/sys/bus"))
    assert found(checks["cuda"], status, "no GPU")
    assert ("device nodes" in checks) == (status == "warning")
    assert not {"persistence", "imex", "gpu banks"} & set(checks)


@pytest.mark.parametrize(("result", "remedy"), [(NOT_READY, "fabricmanager"), (MISMATCH, "Reboot")])
def test_a_broken_driver_fails(daemon, result, remedy):
    checks = doctor(daemon, status=1, env=on_fake_driver(init_result=result))
    assert found(checks["cuda"], "failed", remedy)


def test_the_lines_for_gpus_without_a_bank_make_their_banks(start_daemon, tmp_path):
    env = on_fake_driver(devices=3)
    config = tmp_path / "mtierd.toml"
    config.write_text('[[bank]]\nname = "gpu0"\nkind = "gpu"\ndevice = 1\nsize = "1GiB"\n')
    [finding] = doctor(start_daemon(env=env, flags=["--config", config]), env=env)["gpu banks"]
    assert found([finding], "note", "GPU 0, 2;")
    config.write_text(config.read_text() + "\n".join(finding["lines"]))
    daemon = start_daemon(env=env, flags=["--config", config])
    assert found(doctor(daemon, env=env)["gpu banks"], "ok")
    assert len(json.loads(output("banks", "--json", "--socket", daemon.socket))) == 3


def test_with_no_daemon_every_gpu_gets_lines():
    [finding] = doctor(status=3, env=on_fake_driver())["gpu banks"]
    assert finding["lines"].count("[[bank]]") == 2


def test_device_nodes_must_be_there_and_open(daemon, tmp_path):
    dev = tree(tmp_path / "dev", NODES)
    options = {"env": on_fake_driver(), "prefix": [*seeing(dev, "/dev"), *HUMBLE]}
    assert found(doctor(daemon, **options)["device nodes"], "ok", "all 5")
    (dev / "nvidia1").chmod(0o444)
    assert found(doctor(daemon, **options)["device nodes"], "warning", "not open /dev/nvidia1")
    (dev / "nvidia-uvm").unlink()
    findings = doctor(daemon, **options)["device nodes"]
    assert found(findings, "warning", "missing: /dev/nvidia-uvm ", "nvidia-modprobe")


def test_an_imex_channel_must_be_there_and_open(daemon, tmp_path):
    dev = tree(tmp_path / "dev", {CHANNEL: ""})
    options = {"env": on_fake_driver(), "prefix": [*seeing(dev, "/dev"), *HUMBLE]}
    assert found(doctor(daemon, **options)["imex"], "ok", CHANNEL)
    (dev / CHANNEL).chmod(0)
    assert found(doctor(daemon, **options)["imex"], "note", "may open no channel")
    (dev / CHANNEL).unlink()
    assert found(doctor(daemon, **options)["imex"], "note", "NVreg_CreateImexChannel0=1")
    assert found(doctor(daemon, env=on_fake_driver(vmm=0))["imex"], "ok", "not needed")


def test_fd_handles_are_a_fall_back_but_no_warning(start_daemon):
    daemon = start_daemon("kind=gpu,size=1GiB", env=on_fake_driver())
    assert found(doctor(daemon)["fall-back"], "note", "fd handles", "IMEX channel")


def test_persistence_mode_is_read_for_each_gpu(daemon, tmp_path):
    shared_library(tmp_path / "libnvidia-ml.so.1", NVML)
    env = on_fake_driver()
    env["LD_LIBRARY_PATH"] = f"{tmp_path}:{env['LD_LIBRARY_PATH']}"

    def findings(modes):
        return doctor(daemon, env={**env, "MODES": modes})["persistence"]

    assert found(findings("11"), "ok")
    assert found(findings("10"), "warning", "off for GPU 1,", "nvidia-smi -pm 1")
    assert found(findings("12"), "note", "not known")
