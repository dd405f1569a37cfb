"""The manual's examples run, and its links lead somewhere.

A page's `python` blocks run in order, as one script. A block that cannot run alone says so in its first line, a
comment that starts with "# Needs", and is only compiled. The default address stands for the test's own server.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.servers import Server, run_python

from lossd.client import connect

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
DEFAULT_ADDRESS = "127.0.0.1:50051"

RUN_BLOCKS = """
    import json, os, sys

    page, blocks, folder = sys.argv[1:]
    os.chdir(folder)
    namespace = {"__name__": "__main__"}
    for block in json.loads(blocks):
        code = compile(block, page, "exec")
        if not block.lstrip().startswith("# Needs"):
            exec(code, namespace)
"""


def blocks(page, language):
    """Each with blank lines before it, so that errors have the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, each.start(2)) + each[2] for each in FENCED.finditer(text) if each[1] == language
    ]


def grpcurl_commands(page):
    return [block for block in blocks(page, "sh") if block.lstrip().startswith("grpcurl")]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


def for_pages(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with Server("--state-dir", tmp_path_factory.mktemp("state")) as server:
        yield server.address


@for_pages(page for page in PAGES if blocks(page, "python"))
def test_python_blocks_run(page, address, tmp_path):
    sources = [block.replace(DEFAULT_ADDRESS, address) for block in blocks(page, "python")]
    run_python(RUN_BLOCKS, page, json.dumps(sources), tmp_path, env={"LOSSD_ADDRESS": address})


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")
@for_pages(filter(grpcurl_commands, PAGES))
def test_grpcurl_commands_get_an_answer(page, address):
    for command in grpcurl_commands(page):
        assert DEFAULT_ADDRESS in command
        script = command.replace(DEFAULT_ADDRESS, address)
        done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.strip() not in ("", "{}")


def test_the_op_that_shows_how_to_add_one_works():
    (declaration,) = blocks(ROOT / "docs/architecture.md", "python")
    listing = "from lossd.server.ops import OPS; OPS['soft_cap'] = SOFT_CAP"
    x = np.array([[-3, 0], [1, 2]], "float32")
    with Server(prelude=declaration + listing) as server, connect(server.address) as client:
        assert_allclose(client.forward("soft_cap", input=x, cap=2).output, 2 * np.tanh(x / 2), rtol=1e-6)
        assert_allclose(client.backward("soft_cap", x, input=x, cap=2).input, x / np.cosh(x / 2) ** 2, rtol=1e-5)


@for_pages(PAGES)
def test_relative_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
