"""Runs the programs that deploy/install-check-tools installs."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

from .servers import clean_environment

ROOT = Path(__file__).parents[2]
DEPLOY, TOOLS = ROOT / "deploy", ROOT / ".tools"
SCHEMAS_PYTHON = TOOLS / "schemas/bin/python"

_PATH = os.pathsep.join([f"{TOOLS}/prometheus/usr/bin", f"{TOOLS}/conda/bin", os.environ["PATH"]])


def _launch(command, env):
    assert shutil.which(command[0], path=_PATH), f"{command[0]} is missing: run deploy/install-check-tools."
    return {"args": list(map(str, command)), "env": clean_environment(PATH=_PATH, **env or {}), "text": True}


def run(*command, env=None, stdin=None):
    """What it prints. A failure raises CalledProcessError, with all that it said as a note."""
    try:
        return subprocess.run(**_launch(command, env), input=stdin, capture_output=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        error.add_note(error.stdout + error.stderr)
        raise


@contextlib.contextmanager
def running(*command, **options):
    """A program that is killed after the block. Pytest shows its output if a test fails."""
    with subprocess.Popen(**_launch(command, None), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def fetch(url):
    """The page, or None unless the answer is a success."""
    with contextlib.suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return page.read()
    return None


def manifests(overlay):
    """The resources that one of the folders in deploy/kubernetes gives, by their kind."""
    to_json = "import json, sys, yaml; json.dump(list(yaml.safe_load_all(sys.stdin)), sys.stdout)"
    rendered = run("kubectl", "kustomize", DEPLOY / "kubernetes" / overlay)
    resources = json.loads(run(SCHEMAS_PYTHON, "-c", to_json, stdin=rendered))
    by_kind = {resource["kind"]: resource for resource in resources}
    assert len(by_kind) == len(resources)
    return by_kind
