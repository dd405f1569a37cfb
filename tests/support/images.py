"""Builds deploy/Dockerfile with buildah, and runs the image as an engine would with --read-only."""

import contextlib
import json
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path

from .tools import DEPLOY, ROOT, TOOLS, run, running


class Image:
    def __init__(self, root, config):
        self.root, self.config = root, config
        self.entry_point = [*config["Entrypoint"], *config["Cmd"]]

    def command(self, arguments, variables, folders):
        """Runs `arguments` as the image's user, with its variables. `folders` are mounted by their paths in it."""
        for inside in folders:
            (self.root / inside.lstrip("/")).mkdir(parents=True, exist_ok=True)
        environment = [*self.config["Env"], *[f"{name}={value}" for name, value in variables.items()]]
        steps = [
            ["mount", "--bind", "--read-only", self.root, self.root],
            *[["mount", "--rbind", path, f"{self.root}{path}"] for path in ("/proc", "/dev", "/sys")],
            *[["mount", "--bind", outside, f"{self.root}{inside}"] for inside, outside in folders.items()],
            ["exec", "chroot", f"--userspec={self.config['User']}", self.root, "env", "-i", *environment, *arguments],
        ]
        return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]

    @contextlib.contextmanager
    def serving(self, variables, folders, wrapper=()):
        """The server's process, once it is ready."""
        with running(*wrapper, *self.command(self.entry_point, variables, folders), stdout=subprocess.PIPE) as process:
            assert process.stdout.readline(), "the server did not start"
            yield process


@contextlib.contextmanager
def built_image(folder, target):
    def buildah(*arguments):
        storage = "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"
        return run("buildah", *storage, *arguments, env={"BUILDAH_ISOLATION": "chroot"}).strip()

    try:
        base = buildah("from", "scratch")
        buildah("add", base, TOOLS / "base/root.tar", "/")
        buildah("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base)
        buildah("commit", "--rm", base, "base")
        buildah(
            "build",
            "--format=docker",  # the other has no health check
            "--pull-never",
            "--build-arg=BASE=localhost/base",
            # pip must trust what this machine trusts.
            f"--volume={ssl.get_default_verify_paths().cafile}:/etc/ssl/certs/ca-certificates.crt:ro",
            f"--file={DEPLOY}/Dockerfile",
            f"--target={target}",
            "--tag=lossd",
            ROOT,
        )
        config = json.loads(buildah("inspect", "--type=image", "lossd"))["Docker"]["config"]
        yield Image(Path(buildah("mount", buildah("from", "--pull-never", "lossd"))), config)
    finally:
        shutil.rmtree(folder)  # some gigabytes, which pytest would keep
