import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.certificates import identity, mount, new_identity, tls_flags
from support.problems import LARGE, SMALL, assert_works, problem
from support.servers import Server, eventually, http_get, run_python
from support.wire import SERVING, call_frame, open_channel, raw_stream, reason
from typer.testing import CliRunner

from lossd.cli.app import app
from lossd.client import TLS, InvalidArgument, Unauthenticated, Unavailable, connect
from lossd.protos import lossd_pb2 as pb

TOKEN, SECOND_TOKEN = "telltale-first", "telltale-second"
TOKENS = f"# for the tests\r\n {TOKEN} \r\n\r\n{SECOND_TOKEN}".encode()

AUTHORITY = trustme.CA()
SERVER = identity(AUTHORITY, "127.0.0.1", "lossd.test")

REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
METHODS = [
    f"/{service.full_name}/{method.name}"
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return mount(tmp_path_factory.mktemp("secret"), **SERVER, tokens=TOKENS)


@pytest.fixture(scope="module")
def guarded(files):
    """Has TLS and tokens, and logs all that it can."""
    with Server(*tls_flags(files), "--token-file", files / "tokens", "--log-level", "debug") as server:
        yield server
        assert "telltale" not in server.log() + server.metrics_page()
        assert "Traceback" not in server.log()


@pytest.fixture
def secure_channel(guarded):
    credentials = grpc.ssl_channel_credentials(SERVER["ca"])
    with grpc.secure_channel(guarded.address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def with_token(channel, token):
    class Interceptor(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=bearer(token)), requests)

    return grpc.intercept_channel(channel, Interceptor())


def failure(address, **options):
    """How a new client's call ends."""
    with connect(address, **{"patience": 0} | options) as client:
        return client.futures.cross_entropy(*problem(*SMALL)).exception()


@pytest.mark.parametrize("token", [TOKEN, f"{SECOND_TOKEN}\n"])
def test_each_token_of_the_file_opens_every_kind_of_call(guarded, files, token):
    with connect(guarded.address, tls=TLS(ca=files / "ca"), token=token) as client:
        assert_works(client)
        assert_works(client, LARGE)
        assert list(client.list_ops()) == list(client.futures.list_ops().result())
        with pytest.raises(InvalidArgument, match="unknown"):
            client.infer_shape("unknown")


@pytest.mark.parametrize(
    ("token", "message"), [("", "needs a token"), (TOKEN[:-1], "does not know"), (f"{TOKEN}x", "does not know")]
)
def test_a_missing_or_wrong_token_is_unauthenticated(guarded, files, token, message):
    before = guarded.metric("lossd_requests_total", code="UNAUTHENTICATED")
    with connect(guarded.address, tls=TLS(ca=files / "ca"), token=token) as client:
        for call in client.list_ops, lambda: client.cross_entropy(*problem(*LARGE)):
            with pytest.raises(Unauthenticated, match=message) as caught:
                call()
            assert caught.value.request_id in guarded.log()
    assert guarded.metric("lossd_requests_total", code="UNAUTHENTICATED") >= before + 2


@pytest.mark.parametrize("metadata", [[], bearer(""), bearer("# for the tests"), [("authorization", f"Basic {TOKEN}")]])
def test_only_health_is_open(guarded, secure_channel, metadata):
    for method in [*METHODS, REFLECTION, "/lossd.v2.NotYetWritten/Method"]:
        with pytest.raises(grpc.RpcError) as caught:
            secure_channel.unary_unary(method)(b"", metadata=metadata, timeout=30)
        assert (caught.value.code(), reason(caught.value)) == (grpc.StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED")
    check = health_pb2_grpc.HealthStub(secure_channel).Check
    assert check(health_pb2.HealthCheckRequest(), metadata=metadata).status == SERVING
    assert http_get(guarded.metrics_address, "/readyz")[0] == 200


def test_reflection_answers_a_caller_with_a_token(secure_channel):
    list_services = b"\x3a\x00"
    [reply] = secure_channel.stream_stream(REFLECTION)(iter([list_services]), metadata=bearer(TOKEN), timeout=30)
    assert b"lossd.v1.LossService" in reply


def test_a_client_talks_only_to_a_server_that_it_trusts(guarded, files, tmp_path):
    stranger = mount(tmp_path, **new_identity())
    for tls, words in [
        (False, "whether the server needs TLS"),
        (True, "certificate"),
        (TLS(ca=stranger / "ca"), "certificate"),
        (TLS(ca=files / "ca", server_name="other.test"), "verification"),
    ]:
        error = failure(guarded.address, tls=tls, token=TOKEN)
        assert isinstance(error, Unavailable)
        assert words in str(error)
    assert not failure(guarded.address, tls=TLS(ca=files / "ca", server_name="lossd.test"), token=TOKEN)
    assert not failure([guarded.address, guarded.address], tls=TLS(ca=files / "ca"), token=TOKEN)


def test_variables_secure_a_client_and_leave_its_private_server_alone(guarded, files):
    script = """
        import os
        from support.problems import assert_works
        from lossd.client import connect

        assert_works(connect())
        del os.environ["LOSSD_ADDRESS"]
        assert_works(connect())
    """
    variables = {"ADDRESS": guarded.address, "TLS_CA": files / "ca", "TOKEN_FILE": files / "tokens", "TOKEN": "other"}
    variables |= {"TLS_CERT": files / "cert", "TLS_KEY": files / "key", "TLS_CLIENT_CA": files / "ca"}
    run_python(script, env={f"LOSSD_{name}": str(value) for name, value in variables.items()})


def test_tokens_rotate_and_a_revoked_one_loses_its_stream(tmp_path):
    ours, theirs = mount(tmp_path / "server", tokens=b"old"), mount(tmp_path / "client", token=b"old")
    with (
        Server("--token-file", ours / "tokens", env={"LOSSD_TOKEN": "outranked"}) as server,
        connect(server.address, token_file=theirs / "token") as client,
        open_channel(server.address) as channel,
        raw_stream(with_token(channel, "old")) as stream,
    ):
        assert isinstance(failure(server.address, token="outranked"), Unauthenticated)
        assert_works(client)
        mount(ours, tokens=b"new\nold\n")
        eventually(lambda: not failure(server.address, token="new"))
        stream.send(call_frame(1, *problem(*SMALL)))
        assert stream.reply().header

        mount(theirs, token=b"new")
        mount(ours)
        eventually(lambda: "keeping the earlier credentials" in server.log())
        assert not failure(server.address, token="old")

        mount(ours, tokens=b"new")
        with pytest.raises(grpc.RpcError) as caught:
            stream.reply()
        assert (caught.value.code(), caught.value.details()) == (
            grpc.StatusCode.UNAUTHENTICATED,
            "the call's token was revoked.",
        )
        assert isinstance(failure(server.address, token="old"), Unauthenticated)
        assert_works(client)
        assert "Traceback" not in server.log()


def test_client_certificates_are_required_and_both_sides_rotate(tmp_path):
    def tls(folder):
        return TLS(ca=folder / "ca", cert=folder / "cert", key=folder / "key")

    ours, theirs = mount(tmp_path / "server", **SERVER), mount(tmp_path / "client", **identity(AUTHORITY, "worker"))
    stranger = mount(tmp_path / "stranger", **new_identity("worker") | {"ca": SERVER["ca"]})
    with Server("--listen", "0.0.0.0:0", *tls_flags(ours), "--tls-client-ca", ours / "ca") as server:
        address = server.address.replace("0.0.0.0", "127.0.0.1")
        for refused in TLS(ca=theirs / "ca"), tls(stranger):
            assert isinstance(failure(address, tls=refused), Unavailable)
        with connect(address, tls=tls(theirs)) as client:
            assert_works(client)
            successor = trustme.CA()
            mount(ours, **identity(successor) | {"key": SERVER["key"]})
            eventually(lambda: "keeping the earlier credentials" in server.log())
            assert not failure(address, tls=tls(theirs))

            mount(ours, **identity(successor))
            eventually(lambda: failure(address, tls=tls(theirs)))
            mount(theirs, **identity(successor, "worker"))
            assert_works(client, LARGE)  # which needs a connection that the client has not yet opened


def test_insecure_lets_a_server_listen_beyond_loopback_and_a_variable_can_hold_its_token():
    with Server("--listen", "0.0.0.0:0", env={"LOSSD_INSECURE": "True", "LOSSD_TOKEN": f"{TOKEN}\n"}) as server:
        address = server.address.replace("0.0.0.0", "127.0.0.1")
        assert "--insecure" in server.log()
        assert not failure(address, token=TOKEN)
        assert isinstance(failure(address), Unauthenticated)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--listen 0.0.0.0:0", "--tls-cert --tls-key --token-file LOSSD_TOKEN --tls-client-ca --insecure"),
        ("--listen [::]:0 --token-file tokens", "--insecure"),
        ("--listen 0.0.0.0:0 --tls-cert cert --tls-key key", "--insecure"),
        ("--tls-cert cert", "--tls-key"),
        ("--tls-client-ca ca", "--tls-cert"),
        ("--listen unix:socket --tls-cert cert --tls-key key", "Unix"),
        ("--tls-cert cert --tls-key missing", "missing No such file"),
        ("--tls-cert ca --tls-key key", "not a certificate and its unencrypted key"),
        ("--tls-cert cert --tls-key key --tls-client-ca tokens", "holds no certificate"),
        ("--token-file empty", "holds no token"),
        ("--token-file spaced", "line 2"),
    ],
)
def test_unsafe_or_useless_settings_are_refused_with_the_remedy(monkeypatch, tmp_path, flags, words):
    monkeypatch.chdir(mount(tmp_path, **SERVER, tokens=TOKENS, empty=b"\n", spaced=b"fine\ntelltale too"))
    monkeypatch.setattr("lossd.server.app.lifecycle.listen", lambda *_: pytest.fail("the server would have started"))
    result = CliRunner().invoke(app, ["serve", *flags.split()], env={"LOSSD_TOKEN": None, "LOSSD_INSECURE": None})
    assert result.exit_code == 1
    assert all(word in result.output for word in words.split())
    assert "telltale" not in result.output


@pytest.mark.parametrize("address", ["0.0.0.0:1", "lossd.test:1", "localhost.test:1", "127.0.0.1:1,0.0.0.0:1"])
def test_the_sdk_sends_no_token_in_the_clear_beyond_loopback(monkeypatch, address):
    monkeypatch.setenv("LOSSD_TOKEN", TOKEN)
    with pytest.raises(InvalidArgument, match="in the clear") as caught:
        connect(address, tls=False)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": "telltale\ntoo"}, "not a token"),
        ({"token": b"telltale"}, "not a token"),
        ({"token": "telltale", "token_file": "token"}, "not both"),
        ({"token_file": "missing"}, "cannot read"),
        ({"tls": "ca.pem"}, r"TLS\(ca="),
        ({"tls": TLS(ca="missing")}, "cannot read"),
        ({"tls": TLS(cert="cert")}, "together"),
        ({"tls": TLS(cert="cert", key="-----BEGIN telltale")}, "by its path"),
    ],
)
def test_the_sdk_refuses_useless_credentials_without_repeating_them(options, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        connect("127.0.0.1:1", **options)
    assert "telltale" not in str(caught.value)
