import shutil
import ssl
import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from maskwell.runtime import InputError, load
from maskwell.service.settings import ServerSettings
from tests.helpers.support import free_port, serving, skip_outside_ci


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("openssl"):
        skip_outside_ci("openssl is not installed")
    folder = tmp_path_factory.mktemp("our keys")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    for line in [
        f"{new} -addext subjectAltName=IP:127.0.0.1 -out cert -keyout key",
        f"{new} -out other-cert -keyout other-key",
        "pkey -in key -out locked -aes256 -passout pass:secret",
    ]:
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_http_and_grpc_answer_over_tls_and_only_so(folder, repository):
    shutil.copytree(repository / "ner", folder / "model_repository/ner")
    with load("ner", repository) as model:
        [expected] = model.predict(["Ann left."])
    address = f"127.0.0.1:{(port := free_port())}"
    options = ["--tls-cert=cert", "--tls-key=key", "--api-key=k", f"--grpc-port={port}"]
    with serving(*options, cwd=folder) as server:
        url = server.url.replace("http:", "https:")
        assert f"Ready at {url}" in server.output()
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            context = ssl.create_default_context(cafile=folder / "cert")
            context.maximum_version = version
            with httpx.Client(verify=context, headers={"Authorization": "Bearer k"}) as client:
                reply = client.post(f"{url}/models/ner", json={"inputs": "Ann left."}, timeout=60)
                assert reply.json() == expected
                too_long = client.get(f"{url}/{'a' * 9000}")
                assert too_long.status_code == 414
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/readyz")

        def check(channel):
            with channel:
                request = health_pb2.HealthCheckRequest()
                return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status

        trusted = grpc.ssl_channel_credentials((folder / "cert").read_bytes())
        assert (
            check(grpc.secure_channel(address, trusted)) == health_pb2.HealthCheckResponse.SERVING
        )
        with pytest.raises(grpc.RpcError):
            check(grpc.insecure_channel(address))
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        ("cert", None, "needs both"),
        ("cert", "absent", "absent cannot be read"),
        ("cert", "other-key", "key values mismatch"),
        ("key", "cert", "not a PEM certificate"),
        ("cert", "locked", "is encrypted"),
    ],
)
def test_a_pair_that_cannot_serve_is_refused_before_the_start(folder, cert, key, message):
    with pytest.raises(InputError, match=message):
        ServerSettings.read(tls_cert=folder / cert, tls_key=key and folder / key)
