"""The server as a process: who may connect, its limits, and how it and its clients end."""

import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import require, run

import ext
from ext import cli
from ext.errors import BackendUnavailable, FileError, RemoteError
from ext_backend_remote import protocol

sys.path.append(str(Path(__file__).parent))
from remote_ops import Odd
from remote_support import Server, eventually

TOKEN = "correct-horse-battery"


def channel_to(server):
    return grpc.insecure_channel(server.endpoint, [("grpc.enable_http_proxy", 0)])


def is_serving(server):
    with channel_to(server) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "0.0.0.0"], "needs TLS"),
        (["--host", "::", "--token-file", __file__], "needs TLS"),
        (["--host", "0.0.0.0", "--tls-cert", __file__, "--tls-key", __file__], "and a token"),
        (["--tls-cert", __file__], "go together"),
        (["--files", __file__], "is no folder"),
        (["--max-clients", "0"], "--max-clients"),
        (["--device", "cpu:9"], "no device cpu:9"),
    ],
)
def test_unsafe_or_wrong_options_are_refused_before_listening(options, words, capsys, monkeypatch):
    monkeypatch.delenv("EXT_REMOTE_TOKEN", raising=False)
    monkeypatch.setattr(grpc, "server", lambda *args, **kwargs: pytest.fail("it went on to listen"))
    assert cli.main(["serve", *options]) == 1
    assert words in capsys.readouterr().err


def test_tls_and_a_token_keep_others_out_and_the_token_is_never_shown(tmp_path, monkeypatch):
    require(shutil.which("openssl"), "it needs openssl")
    for name in ("ours", "other"):
        run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"),
        )
    ca = tmp_path / "ours.pem"
    with Server("--tls-cert", ca, "--tls-key", tmp_path / "ours.key", env={"EXT_REMOTE_TOKEN": TOKEN}) as server:
        shown = [server.banner]
        for options, words in (
            ({"token": TOKEN + "x", "ca": ca}, "token is wrong"),
            ({"token": None, "ca": ca}, "token is wrong or missing"),
            ({"token": TOKEN}, "pass ca="),
            ({"token": TOKEN, "ca": tmp_path / "other.pem"}, "certificate"),
        ):
            with pytest.raises(RemoteError, match=words) as caught:
                server.connect(**options)
            shown.append(repr(caught.value))
        with pytest.raises(FileError, match="ca file"):
            server.connect(ca=tmp_path / "absent.pem")
        monkeypatch.setenv("EXT_REMOTE_TOKEN", TOKEN)
        device = server.connect(token=None, ca=ca)
        x = ext.asarray([1.0], device=device)
        assert x.item() == 1 and "refused" in server.log()
        assert TOKEN not in repr([shown, server.log(), device, x, vars(device), vars(device.engine)])


def test_limits_refuse_quickly_and_the_other_clients_go_on():
    def send(*frames):
        with channel_to(server) as channel:
            return list(channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")(iter(frames), timeout=20))

    with Server("--max-clients", 2) as server:
        x = ext.asarray([1.0], device=server.connect())
        for frame, code in ((bytes(9 << 20), "RESOURCE_EXHAUSTED"), (b"\x80\x04N.", "INVALID_ARGUMENT")):
            with pytest.raises(grpc.RpcError) as caught:
                send(frame)
            assert caught.value.code().name == code and "--max-clients" not in caught.value.details()
            eventually(lambda: server.log().count("left") == server.log().count("connected") - 1)
        second = server.connect()
        with pytest.raises(RemoteError, match="2 clients, its --max-clients"):
            server.connect()
        assert is_serving(server)
        second.close()
        eventually(lambda: server.log().count("left") == 3)
        server.connect().synchronize()
        assert x.item() == 1
        port = server.endpoint.rpartition(":")[2]
        assert "the port is taken" in run(sys.executable, "-m", "ext", "serve", "--port", port, status=1).stderr


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_server_fails_a_pending_read_and_all_later_calls_within_seconds(blow):
    with Server() as server:
        x = ext.asarray([1.0], device=server.connect())
        pending = Odd.stall(x, 60.0)
        threading.Timer(0.2, server.process.send_signal, [blow]).start()
        start = time.monotonic()
        for call in (pending.numpy, lambda: x + 1, x.device.synchronize):
            with pytest.raises(RemoteError, match=f"{server.address}: the connection is lost"):
                call()
        assert time.monotonic() - start < 10
    with pytest.raises(RemoteError, match="cannot connect"):
        server.connect()
    with pytest.raises(BackendUnavailable, match="closed"):
        x.numpy()


def test_sigterm_finishes_the_work_in_hand_and_takes_no_new_client():
    with Server() as server:
        x = ext.asarray([1.0], device=server.connect())
        pending = Odd.stall(x, 1.5)
        server.process.terminate()
        eventually(lambda: not is_serving(server))
        with pytest.raises(RemoteError, match="shutting down"):
            server.connect()
        assert (pending + 1).item() == 3
        assert server.process.wait(10) == 0
