"""The start-up check accepts just the keys with which gRPC completes a handshake."""

import subprocess

import pytest

import apex_replay as ar
from apex_replay_server import Server

CURVE = "ec -pkeyopt ec_paramgen_curve:"
P_256 = f"{CURVE}P-256"
WRONG_TYPE = "a type of key that gRPC cannot use"


@pytest.fixture
def certify(tmp_path, pems):
    """Makes a certificate and its key. `pems` has seen to it that there is an openssl."""

    def make(name, key_type, signer=None):
        made = {"cert": tmp_path / f"{name}.pem", "key": tmp_path / f"{name}.key"}
        command = f"openssl req -x509 -newkey {key_type} -nodes -days 2 -subj /CN={name}".split()
        command += ["-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-out", made["cert"], "-keyout", made["key"]]
        command += ["-CA", signer["cert"], "-CAkey", signer["key"]] if signer else []
        subprocess.run(command, check=True, capture_output=True)
        return made

    return make


@pytest.mark.parametrize(
    ("key_type", "cause"),
    [
        ("ed25519", WRONG_TYPE),
        ("ed448", WRONG_TYPE),
        (f"{CURVE}P-521", WRONG_TYPE),
        (f"{CURVE}P-224", WRONG_TYPE),
        (f"{CURVE}secp256k1", WRONG_TYPE),
        (f"{P_256} -pkeyopt ec_param_enc:explicit", WRONG_TYPE),
        ("rsa-pss -pkeyopt rsa_keygen_bits:2048", WRONG_TYPE),
        ("rsa:1024", "too short a key"),
    ],
)
def test_a_key_that_cannot_be_used_is_refused_at_the_start(certify, key_type, cause):
    """Its authority has a usable key, and follows it in the file."""
    authority = certify("authority", P_256)
    own = certify("own", key_type, authority)
    own["cert"].write_text(own["cert"].read_text() + authority["cert"].read_text())
    message = rf"own\.pem .*{cause}.*Make one with RSA.*P-256.*P-384"
    with pytest.raises(ar.InvalidInput, match=message):
        Server(port=0, tls_cert=own["cert"], tls_key=own["key"])
    with pytest.raises(ar.InvalidInput, match=message):
        ar.Client("localhost", tls=ar.TLS(**own))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key_type", "authority_key_type"),
    [("rsa:2048", "ed25519"), (P_256, f"{CURVE}P-521"), (f"{CURVE}P-384", f"{CURVE}P-224")],
)
def test_the_keys_that_are_accepted_work_on_both_sides(
    serve, certify, tmp_path, key_type, authority_key_type
):
    authority = certify("authority", authority_key_type)
    own = certify("own", key_type, authority)
    chain, bundle = tmp_path / "chain.pem", tmp_path / "bundle.pem"
    chain.write_text(own["cert"].read_text() + authority["cert"].read_text(), newline="\r\n")
    unusable = certify("other", "ed448")["cert"]
    bundle.write_text(f"{unusable.read_text()}# ours\n{authority['cert'].read_text()}")
    address = serve(tls_cert=chain, tls_key=own["key"], tls_client_ca=bundle).address
    with ar.Client(address, tls=ar.TLS(ca=bundle, **own)) as client:
        assert len(client.insert({"x": [1]})) == 1


def test_an_authority_whose_signatures_cannot_be_checked_is_refused(certify, pems):
    authority = certify("authority", "ed448", certify("root", "ed25519"))["cert"]
    own = pems["server"]
    with pytest.raises(ar.InvalidInput, match=r"tls_client_ca file .* types that work are RSA"):
        Server(port=0, tls_cert=own["cert"], tls_key=own["key"], tls_client_ca=authority)
    with pytest.raises(ar.InvalidInput, match=r"tls\.ca file .* types that work are RSA"):
        ar.Client("localhost", tls=authority)
