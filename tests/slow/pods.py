"""Stands in for a node: runs a Pod, as the API server holds it, in a container of the image.

It follows the pod's arguments, environment, volumes, user, restrictions, memory limit and DNS name.
"""

import base64
import contextlib
import re
import secrets


class Node:
    def __init__(self, engine, image, folder, get):
        """`get(kind, name)` reads an object from the API server."""
        self.engine, self._image, self._folder, self._get = engine, image, folder, get
        self.network = f"apex-replay-test-{secrets.token_hex(6)}"
        self._stack = contextlib.ExitStack()
        self._claims = set()

    def __enter__(self):
        self.engine.run("network", "create", self.network)
        return self

    def __exit__(self, *_):
        self._stack.close()
        self.engine.attempt("volume", "rm", *self._claims)
        self.engine.run("network", "rm", self.network)

    def start(self, pod):
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        assert "command" not in container
        env = {each["name"]: _value_of(each, pod) for each in container["env"]}
        args = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], a) for a in container["args"]]
        user, rights = spec["securityContext"], container["securityContext"]
        service = self._get("service", spec["subdomain"])
        assert service["spec"]["clusterIP"] == "None"
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        name = f"{spec['hostname']}.{spec['subdomain']}"
        flags = [
            f"--network={self.network}",
            f"--network-alias={name}",
            f"--network-alias={name}.{pod['metadata']['namespace']}.svc",
            f"--user={user['runAsUser']}:{user['runAsGroup']}",
            *(self.engine.read_only() if rights["readOnlyRootFilesystem"] else ()),
            f"--memory={container['resources']['limits']['memory'].removesuffix('i')}",
            f"--stop-timeout={spec['terminationGracePeriodSeconds']}",
            *(f"--cap-drop={capability}" for capability in rights["capabilities"]["drop"]),
            *(f"--env={name}={value}" for name, value in env.items()),
        ]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            source, mode = self._source(volumes[mount["name"]]), mount.get("readOnly")
            flags.append(f"--volume={source}:{mount['mountPath']}:{'ro,z' if mode else 'rw'}")
        return self._stack.enter_context(self.engine.start(self._image, flags, args))

    def update_config(self, pod):
        """As a kubelet does in time: it writes the files anew, and swaps a link to their folder."""
        for volume in pod["spec"]["volumes"]:
            if "configMap" in volume:
                self._source(volume)

    def _source(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            name = f"{self.network}-{self._get('pvc', claim['claimName'])['metadata']['uid']}"
            self._claims.add(name)
            return name
        if "emptyDir" in volume:
            folder = self._folder / secrets.token_hex(6)
            folder.mkdir()
            folder.chmod(0o777)
            return folder
        if "secret" in volume:
            encoded = self._get("secret", volume["secret"]["secretName"])["data"]
            files = {name: base64.b64decode(text).decode() for name, text in encoded.items()}
        else:
            files = self._get("configmap", volume["configMap"]["name"])["data"]
        folder = self._folder / volume["name"]
        version = folder / f"..{secrets.token_hex(6)}"
        version.mkdir(parents=True)
        for each in (folder, version):
            each.chmod(0o755)
        for name, text in files.items():
            (version / name).write_text(text)
            (version / name).chmod(0o644)
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(f"..data/{name}")
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")
        return folder


def _value_of(variable, pod):
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    if label := re.fullmatch(r"metadata\.labels\['(.*)'\]", path):
        return pod["metadata"]["labels"][label[1]]
    return pod["metadata"][path.removeprefix("metadata.")]
