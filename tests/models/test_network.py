"""Downloads behind a proxy, and the coordinator's address. Every socket here is on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

import mti_jax as mti
from mti_jax.runner.process_group import ProcessGroup


class RefusingProxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.targets.append(self.path)
        self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def proxy(monkeypatch, tmp_path):
    """A proxy that refuses every tunnel. The hub's endpoint is on its port too."""
    with HTTPServer(("127.0.0.1", 0), RefusingProxy) as server:
        server.targets, address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("https_proxy", f"http://user:secret@{address}")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"https://{address}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()  # a session reads the proxy variables once
        yield server
        huggingface_hub.close_session()
        server.shutdown()


def test_a_proxys_refusal_is_an_mti_error(proxy):
    with pytest.raises(mti.MTIError, match=r"proxy refused .*'some/model' \(403 .*HTTPS_PROXY") as raised:
        mti.load("some/model")
    assert set(proxy.targets) == {f"127.0.0.1:{proxy.server_port}"}
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("url", ["ftp://user:secret@127.0.0.1:{port}", "http://127.0.0.1:port"])
def test_an_unusable_proxy_url_is_an_mti_error(proxy, monkeypatch, url):
    monkeypatch.setenv("https_proxy", url.format(port=proxy.server_port))
    with pytest.raises(mti.MTIError, match=r"'some/model' .*any proxy") as raised:
        mti.load("some/model")
    assert "secret" not in str(raised.value)


JOIN_SCRIPT = """
import ipaddress, json, os, sys, jax, psutil
from mti_jax.runner.process_group import ProcessGroup
group, settings, environment = ProcessGroup(), jax.config.values, dict(os.environ)
group.join(*json.loads(sys.argv[1]))
sockets = [entry.laddr for entry in psutil.Process().net_connections() if entry.status == "LISTEN"]
addresses = [f"{getattr(ipaddress.ip_address(ip), 'ipv4_mapped', None) or ip}:{port}" for ip, port in sockets]
changed = [name for name in settings if settings[name] != jax.config.values[name]]
print(json.dumps([addresses, changed, environment == dict(os.environ)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8 on loopback")
@pytest.mark.parametrize("source", ["option", "environment", "slurm"])
def test_the_coordinator_listens_only_on_its_address_and_uses_no_proxy(proxy, build_cpu_environment, source):
    with socket.create_server(("127.0.0.2", 0)) as reserved:
        port = reserved.getsockname()[1]
    address = f"127.0.0.2:{port}"
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.2", "NTASKS": "1", "PROCID": "0", "LOCALID": "0"}
    slurm_variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    arguments, variables = {
        "option": ([address, 1, 0], {}),
        "environment": ([None, 1, 0], {"JAX_COORDINATOR_ADDRESS": address}),
        "slurm": ([None] * 3, slurm_variables | {"JAX_COORDINATOR_PORT": str(port)}),
    }[source]
    command = [sys.executable, "-c", JOIN_SCRIPT, json.dumps(arguments)]
    output = subprocess.check_output(command, env=build_cpu_environment(1) | variables, timeout=120)
    assert json.loads(output) == [[address], [], True]
    assert proxy.targets == []


def test_a_coordinator_port_that_is_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(mti.MTIError, match=f"can't listen on {address} .*in use"):
            ProcessGroup().join(address, 2, 0)
