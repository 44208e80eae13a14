"""A service that only this program and its workers use."""

import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from apex_replay_server import Server

# Other threads' clients may read these at any moment, and neither harms a private service.
_READ_BY_CLIENTS = {"APEX_REPLAY_KERNELS", "APEX_REPLAY_TOKEN"}


class PrivateService:
    """Owns a Server on a free port, and the file of the token that keeps other users out."""

    def __init__(self, **options: Any) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.token_file = Path(self._folder.name, "token")
        self.token_file.write_text(secrets.token_hex(16))
        # A Server reads these, but they describe the user's service, which must be left alone.
        names = {name for name in os.environ if name.upper().startswith("APEX_REPLAY_")}
        hidden = {name: os.environ.pop(name) for name in names - _READ_BY_CLIENTS}
        try:
            self._server = Server(port=0, token_file=self.token_file, **options)
        finally:
            os.environ.update(hidden)
        self.address, self.configure = self._server.address, self._server.configure

    def close(self) -> None:
        self._server.close()
        self._folder.cleanup()
