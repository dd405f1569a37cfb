"""Certificates and tokens in files, laid out as Kubernetes mounts a secret."""

import tempfile
from pathlib import Path

import trustme


def identity(authority, *names):
    """The contents of `ca`, `cert` and `key` for one side of a connection."""
    leaf = authority.issue_cert(*names or ["127.0.0.1"])
    return {
        "ca": authority.cert_pem.bytes(),
        "cert": leaf.cert_chain_pems[0].bytes(),
        "key": leaf.private_key_pem.bytes(),
    }


def new_identity(*names):
    return identity(trustme.CA(), *names)


def mount(folder, **contents):
    """Write or replace all the files at once, by swapping the link that they are reached through."""
    folder.mkdir(exist_ok=True)
    version = Path(tempfile.mkdtemp(dir=folder))
    for name, content in contents.items():
        (version / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")
    return folder


def tls_flags(folder):
    return "--tls-cert", folder / "cert", "--tls-key", folder / "key"
