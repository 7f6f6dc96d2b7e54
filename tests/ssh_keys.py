"""SSH keys for the tests of signatures."""

import subprocess


def new_key(path, kind="ed25519", passphrase=""):
    rounds = ["-a", "1"]  # The default makes each use of a passphrase slow.
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, *rounds, "-C", "", "-f", path], check=True)
    return path


def public(key):
    return key.with_suffix(".pub").read_text().strip()


def fingerprint(key):
    listed = subprocess.run(["ssh-keygen", "-l", "-f", key.with_suffix(".pub")], check=True, capture_output=True)
    return listed.stdout.decode().split()[1]


def without_the_users_agent(patch):
    for name in ("SSH_AUTH_SOCK", "SSH_ASKPASS", "SSH_ASKPASS_REQUIRE", "DISPLAY", "WAYLAND_DISPLAY"):
        patch.delenv(name, raising=False)
