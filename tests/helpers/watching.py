"""What the tests of the HTTP port need."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from apex_replay_server import Server
from support import eventually

TOKEN = "correct: horse battery"


class Page(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def token_file(folder):
    (folder / "token").write_text(TOKEN)
    return folder / "token"


def get(url, path, method="GET", tls=None, **headers):
    place = urlsplit(url).netloc
    connection = http.client.HTTPConnection(place, timeout=15)
    if tls:
        connection = http.client.HTTPSConnection(place, timeout=15, context=tls)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return Page(response.status, response.headers, response.read())
    finally:
        connection.close()


def refresh(server):
    """Has a service in this process ask its shards now, so that no answer is from before."""
    if isinstance(server, Server):
        server._site.refresh()


def state_when(server, holds=bool, table="replay", **access):
    """The page's state, from now on, once it passes a test."""

    def look():
        refresh(server)
        state = json.loads(get(server.http_url, f"/page/state?table={table}", **access).body)
        return state and holds(state) and state

    return eventually(look)


def metrics_when(server, holds=bool):
    """By name and label values, such as ("size_items", "0", "replay"), once they pass a test."""

    def look():
        refresh(server)
        families = text_string_to_metric_families(get(server.http_url, "/metrics").body.decode())
        found = {
            (sample.name.removeprefix("apex_replay_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }
        return holds(found) and found

    return eventually(look)


def titles(state):
    return [finding["title"] for finding in state["findings"]]
