import re
from pathlib import Path

from typer.main import get_command

from lossd.cli.app import app

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/operations.md").read_text()


def in_first_column(pattern):
    return {name for cell in re.findall(r"^\| (.*?) \|", PAGE, re.MULTILINE) for name in re.findall(pattern, cell)}


def test_it_lists_every_setting():
    flags = {option.opts[0] for option in get_command(app).commands["serve"].params if not option.hidden}
    assert in_first_column(r"--[\w-]+") == flags


def test_it_lists_every_metric(tcp_server):
    assert in_first_column(r"lossd_\w+") == set(re.findall(r"# TYPE (lossd_\w+)", tcp_server.metrics_page()))


def test_it_lists_every_alert():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert in_first_column(r"Lossd\w+") == set(alerts)
