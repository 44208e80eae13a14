"""A forwarded port, as of ssh or a container, with faults that a test can turn on."""

import contextlib
import math
import socket
import threading
import time


class Tunnel:
    """Forwards a port. It can lose what the server sends, and then cut its connections."""

    def __init__(self, address, port=0):
        host, target = address.split(":")
        self._target, self._sockets = (host, int(target)), []
        self._listener = socket.create_server(("127.0.0.1", port))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_losing_answers = self.is_hanging_up = False
        self.delay_s, self.bytes_per_s = 0, math.inf
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.is_hanging_up:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for pair in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink, is_answer):
        with contextlib.suppress(OSError), source:
            while data := source.recv(65536):
                if not (is_answer and self.is_losing_answers):
                    time.sleep(self.delay_s + len(data) / self.bytes_per_s)
                    sink.sendall(data)

    def cut(self):
        cut, self._sockets = self._sockets, []
        for each in cut:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.is_losing_answers = False

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
