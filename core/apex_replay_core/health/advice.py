"""What to run to put the first items into an empty table."""

import json
import shlex
from typing import NamedTuple

from apex_replay_core import names
from apex_replay_core.net import rendezvous
from apex_replay_proto.v1 import replay_pb2


class Needs(NamedTuple):
    """What a client must give the service."""

    token: bool = False
    tls: bool = False
    certificate: bool = False
    address: str = ""  # if it is not a shard's own


def first_steps(
    address: str, table: str, settings: replay_pb2.TableSettings, needs: Needs
) -> list[tuple[str, str]]:
    """Pairs of a purpose and its code. Words in capitals stand for the user's own values."""
    address = needs.address or address
    arguments = [json.dumps(address, ensure_ascii=False)]  # a folder's name may need escapes
    flags = [shlex.quote(address), "--seconds 60"]
    if table != names.DEFAULT_TABLE:
        arguments.append(f'table="{table}"')
        flags.append(f"--table {shlex.quote(table)}")
    if needs.token and not address.startswith(rendezvous.SCHEME):
        arguments.append("token=TOKEN")
        flags.append("--token-file TOKEN_FILE")
    if needs.tls:
        files = ("ca", "cert", "key") if needs.certificate else ("ca",)
        arguments.append(
            f"tls=apex_replay.TLS({', '.join(f'{f}={f.upper()}_FILE' for f in files)})"
        )
        flags += [f"--tls-{file} {file.upper()}_FILE" for file in files]
    actor = f"with apex_replay.Actor({', '.join(arguments)}) as actor:"
    add = "    actor.add(obs, action, reward, next_obs, terminated, truncated)"
    steps = [("In your program", f"{actor}\n{add}")]
    # The load test refuses a table that would make either side wait, or that needs certain fields.
    is_paced = settings.sampler == names.QUEUE or settings.samples_per_insert or settings.max_uses
    if not (is_paced or settings.writable):
        purpose = "Or try it with made-up items, after which the table is cleared"
        steps.append((purpose, f"apex-replay loadtest {' '.join(flags)}"))
    return steps
