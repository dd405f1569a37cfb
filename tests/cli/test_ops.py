import re
from pathlib import Path

from typer.testing import CliRunner

from lossd.cli.app import app
from lossd.client import connect


def lossd(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})


def test_it_describes_all_that_a_server_offers(tcp_server):
    with connect(tcp_server.address) as client:
        ops = client.list_ops()
    assert re.findall(r"^(\w+): ", lossd("ops").output, re.MULTILINE) == list(ops)
    for name, op in ops.items():
        rows = re.findall(r"^  (input|attribute|output) +(\w+)", lossd("ops", name).output, re.MULTILINE)
        parts = {"input": op.inputs, "attribute": op.attributes, "output": op.outputs}
        assert rows == [(kind, each.name) for kind, declared in parts.items() for each in declared]


def test_it_takes_a_name_in_any_letter_case_and_shows_defaults():
    output = lossd("ops", "NLL_Loss").output
    assert output.startswith("nll_loss: ")
    assert "default 'mean'" in output
    assert "weight[target]" in output  # which Rich would take for markup


def test_an_unknown_op_is_a_usage_error_that_lists_the_known():
    result = lossd("ops", "nll")
    assert result.exit_code == 2
    assert "nll_loss" in result.output


def test_the_reference_in_the_docs_is_current():
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")
    _, _, reference = page.partition("<!-- The rest is the output of `lossd ops --markdown`. -->\n")
    mend = "sed -i '/^<!-- The rest/q' docs/ops.md && lossd ops --markdown >> docs/ops.md"
    assert reference == lossd("ops", "--markdown").output, f"docs/ops.md is stale. Run: {mend}"


def test_the_command_has_a_version_and_a_short_flag_for_help():
    assert re.fullmatch(r"lossd \d+\.\d+\S*\n", lossd("--version").output)
    assert "resident parameters may hold" in lossd("serve", "-h").output
