"""A real Kubernetes control plane on loopback: etcd, the API server and the controllers.

It has no nodes, so it makes pods and claims, and nothing runs them.
"""

import contextlib
import json
import secrets
import subprocess

from building import attempt, need, run
from support import eventually, free_port

_CONTROLLERS = ",".join(
    f"{name}-controller"
    for name in (
        "garbage-collector",
        "persistentvolumeclaim-protection",
        "serviceaccount",
        "statefulset",
    )
)


class ControlPlane:
    def __init__(self, folder, port, token):
        self.config = folder / "kubeconfig"
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "tls.pem"}
        self.config.write_text(
            json.dumps(
                {
                    "clusters": [{"name": "test", "cluster": cluster}],
                    "users": [{"name": "test", "user": {"token": token}}],
                    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                    "current-context": "test",
                }
            )
        )
        self._kubectl = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={folder}/cache"]

    def kubectl(self, *arguments):
        return run(*self._kubectl, *arguments)

    def attempt(self, *arguments):
        return attempt(*self._kubectl, *arguments)


@contextlib.contextmanager
def control_plane(folder):
    need("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    cert, key, tokens = folder / "tls.pem", folder / "tls.key", folder / "tokens.csv"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key),
    )
    token, port = secrets.token_hex(16), free_port()
    tokens.write_text(f"{token},test,test,system:masters\n")
    etcd = f"http://127.0.0.1:{free_port()}"
    plane = ControlPlane(folder, port, token)

    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            log = stack.enter_context(open(folder / f"{program}.log", "w"))
            process = stack.enter_context(subprocess.Popen([program, *flags], stderr=log))
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            "--listen-peer-urls=http://127.0.0.1:0",
        )
        server = start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            *("--bind-address=127.0.0.1", f"--secure-port={port}"),
            # It would otherwise insist on an address beyond loopback to advertise.
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.96.0.0/24"),
        )

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-4000:]
            return plane.attempt("get", "--raw=/readyz").returncode == 0

        eventually(is_ready, timeout_s=120)
        start(
            "kube-controller-manager",
            *(f"--kubeconfig={plane.config}", f"--controllers={_CONTROLLERS}"),
            *("--secure-port=0", "--leader-elect=false"),
        )
        yield plane
