import pytest
from support.problems import assert_works
from support.servers import Server, free_address
from typer.main import get_command
from typer.testing import CliRunner

from lossd.cli.app import app
from lossd.client import connect

OPTIONS = {option.opts[0]: option for option in get_command(app).commands["serve"].params if not option.hidden}


def variable_for(flag):
    return f"LOSSD_{flag.removeprefix('--').upper().replace('-', '_')}"


def test_the_defaults_are_on_loopback():
    assert (OPTIONS["--listen"].default, OPTIONS["--metrics"].default) == ("127.0.0.1:50051", "127.0.0.1:9464")


def test_the_help_names_each_flag_with_its_variable():
    result = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "200"})
    assert result.exit_code == 0
    assert all(variable_for(flag) in result.output for flag in OPTIONS)


def test_variables_set_up_a_server_in_any_letter_case():
    address = free_address()
    settings = {"LISTEN": address, "METRICS": "OFF", "DEVICE": "Cpu", "THREADS": "3", "MEMORY_LIMIT": "1.5 gib"}
    settings |= {"LOG_LEVEL": "INFO", "DRAIN_SECONDS": "1"}
    with Server(env={f"LOSSD_{name}": value for name, value in settings.items()}) as server, connect(address) as client:
        assert (server.address, server.metrics_address) == (address, None)
        assert "computing on cpu with 3 threads and 1.5 GiB" in server.log()
        assert_works(client)


def test_a_flag_outranks_its_variable_and_an_empty_variable_is_unset():
    variables = {"LOSSD_MEMORY_LIMIT": "1GiB", "LOSSD_THREADS": ""}
    with Server("--memory-limit", "250MB", "--log-level", "Error", "--device", "AUTO", env=variables) as server:
        assert server.metric("lossd_memory_limit_bytes") == 250e6
        assert server.log() == ""


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--device", "abacus"),
        ("--threads", "0"),
        ("--threads", "many"),
        ("--memory-limit", "lots"),
        ("--memory-limit", "-1GiB"),
        ("--memory-limit", "8"),
        ("--drain-seconds", "-1"),
        ("--drain-seconds", "nan"),
        ("--connection-seconds", "soon"),
        ("--log-level", "loud"),
        ("--log-format", "xml"),
    ],
)
def test_a_bad_value_is_a_usage_error_as_a_flag_and_as_a_variable(monkeypatch, flag, value):
    monkeypatch.setattr("asyncio.run", lambda serving: serving.close())  # should a value get through
    for arguments, variables in ([f"{flag}={value}"], {}), ([], {variable_for(flag): value}):
        result = CliRunner().invoke(app, ["serve", *arguments], env={"COLUMNS": "200", **variables})
        assert result.exit_code == 2
        assert flag in result.output
